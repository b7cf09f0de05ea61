// How a tensor's axes and strides map to the core's rows of channels x inner.
#pragma once

#include <optional>

#include "dyt/base.hpp"
#include "tensor.hpp"

namespace dyt::python {

// The normalised axes: the last `count`, or with channels first the `count` after the batch.
struct Axes {
  std::size_t count;
  bool channels_first;

  [[nodiscard]] std::size_t first(const View& x) const {
    return channels_first ? 1 : x.sizes.size() - count;
  }
  [[nodiscard]] bool fit(const View& x) const {
    return x.sizes.size() >= count + (channels_first ? 1 : 0);
  }
};

// A tensor that the kernel can read, and the copy that was made for it if there had to be one.
struct Operand {
  nb::object owner;
  dyt_tensor tensor;
};

// The order in which one call walks memory. It is chosen from x, and every operand follows it.
class Layout {
 public:
  Layout(const View& x, Axes axes);

  [[nodiscard]] dyt_shape shape() const { return shape_; }
  [[nodiscard]] Operand read(nb::handle tensor, const View& view) const;
  // A new tensor like x: contiguous, unless x is an image with its channels last in memory.
  [[nodiscard]] nb::object allocate(nb::handle x, const View& view, dyt_output& output) const;

 private:
  [[nodiscard]] std::optional<std::int64_t> row_stride(const View& view) const;

  Shape shape_{1, 1, 1};
  std::size_t row_axes_;  // how many leading axes count rows
  bool channels_innermost_;
  bool x_dense_;
};

// Whether large outputs ask the kernel for huge pages. Returns the old setting.
bool set_huge_pages(bool enabled);

}  // namespace dyt::python
