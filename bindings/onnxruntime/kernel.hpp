// The nodes of version 1 of the domain "dyt", which docs/guides/export-to-onnx.md specifies:
//
//     y      = DyT   (x, alpha, weight, bias, shift)
//     y, sum = AddDyT(x, alpha, weight, bias, shift, residual, x_bias)
//
// An empty tensor stands for an absent parameter. Nothing is optional in ONNX's own sense: shape
// inference in ONNX Runtime 1.23, and earlier, crashes on a custom node that skips an input or an
// output.
#pragma once

#include <array>
#include <cstddef>
#include <optional>

#include "runtime.hpp"

namespace dyt::onnx {

enum Input : std::size_t { kX, kAlpha, kWeight, kBias, kShift, kResidual, kXBias, kInputs };

struct Signature {
  const char* name;
  std::size_t inputs;
  std::size_t outputs;

  [[nodiscard]] bool adds() const { return inputs > kResidual; }
};

inline constexpr Signature kDyT{"DyT", kResidual, 1};
inline constexpr Signature kAddDyT{"AddDyT", kInputs, 2};

// Both calls throw std::invalid_argument for a node that breaks the specification.
class Kernel {
 public:
  Kernel(const OrtApi& api, const OrtKernelInfo* info, const Signature& signature);
  // May run on many threads at once.
  void compute(OrtKernelContext* raw) const;

  [[nodiscard]] const OrtApi& api() const { return api_; }

 private:
  const OrtApi& api_;
  const Signature& signature_;
  dyt_squash squash_;
  bool channels_first_;
  // Asking the runtime for a tensor's shape costs as much as a short row's arithmetic.
  std::array<std::optional<Tensor>, kInputs> constants_;
};

}  // namespace dyt::onnx
