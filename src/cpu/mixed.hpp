// A forward pass whose tensors differ in dtype. Kernels for every mix would take many times as long
// to compile, so short pieces go through float32 buffers in the L1 cache instead.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>

#include "common/element.hpp"
#include "cpu/driver.hpp"
#include "cpu/kernels.hpp"

namespace dyt::cpu {

inline bool is_mixed(const Call& call) {
  const auto differs = [&](const auto& tensor) {
    return tensor.data != nullptr && tensor.dtype != call.x.dtype;
  };
  return differs(call.other) || differs(call.out) || differs(call.sum);
}

class MixedForward {
 public:
  // `in_float` is the layer's float32 kernel.
  MixedForward(const Call& call, const Kernels& kernels, void (*in_float)(const Block&))
      : call_(call), kernels_(kernels), in_float_(in_float) {}

  void operator()(const Block& block) const {
    for (std::int64_t row = 0; row < block.rows; ++row) {
      for (std::int64_t column = 0; column < block.columns; column += kPiece) {
        run_piece(block, row, column, std::min(kPiece, block.columns - column));
      }
    }
  }

 private:
  static constexpr std::int64_t kPiece = 1024;

  void run_piece(const Block& block, std::int64_t row, std::int64_t column,
                 std::int64_t count) const {
    const auto at = [&](const auto& plane, dyt_dtype dtype) {
      return detail::advance(plane.data, dtype, row * plane.stride + column);
    };
    const auto widened = [&](const void* from, dyt_dtype dtype, float* buffer) {
      if (dtype == DYT_FLOAT32) return static_cast<const float*>(from);
      kernels_.conversions[dtype].to_real(from, buffer, count);
      return static_cast<const float*>(buffer);
    };
    alignas(64) float values[kPiece];
    alignas(64) float spare[kPiece];
    const float* x = widened(at(block.x, call_.x.dtype), call_.x.dtype, values);

    if (block.other.data != nullptr) {
      const dyt_dtype residual = call_.other.dtype;
      const dyt_dtype unstored = residual == call_.x.dtype ? residual : DYT_FLOAT32;
      const dyt_dtype dtype = block.sum.data != nullptr ? call_.sum.dtype : unstored;
      void* sum = block.sum.data != nullptr ? at(block.sum, dtype) : spare;
      float* exact = dtype == DYT_FLOAT32 ? static_cast<float*>(sum) : values;
      kernels_.add(x, widened(at(block.other, residual), residual, spare), exact, count);
      if (dtype != DYT_FLOAT32) kernels_.conversions[dtype].from_real(exact, sum, count);
      x = widened(sum, dtype, values);  // y is the DyT of the sum as it was rounded
    }

    void* y = at(block.out, call_.out.dtype);
    const bool narrows = call_.out.dtype != DYT_FLOAT32;
    const std::int64_t channel = call_.shape.inner > 1 ? row : column;
    Block piece = block;
    piece.rows = 1;
    piece.columns = count;
    piece.x.data = x;
    piece.out.data = narrows ? values : y;
    for (const void** values : {&piece.alphas, &piece.shifts, &piece.weight, &piece.bias}) {
      if (*values != nullptr) *values = static_cast<const float*>(*values) + channel;
    }
    in_float_(piece);
    if (narrows) kernels_.conversions[call_.out.dtype].from_real(values, y, count);
  }

  const Call& call_;
  const Kernels& kernels_;
  void (*in_float_)(const Block&);
};

}  // namespace dyt::cpu
