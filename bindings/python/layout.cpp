#include "layout.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <memory>
#include <utility>

namespace dyt::python {
namespace {

bool huge_pages = true;

// An output that the allocator mapped afresh costs more in 4 KiB page faults than in arithmetic.
void advise_huge_pages([[maybe_unused]] const View& view) {
#ifdef MADV_HUGEPAGE
  constexpr std::size_t kHugePage = std::size_t{2} << 20;
  // glibc reuses smaller blocks, and there the advice only costs time.
  constexpr std::size_t kAlwaysMapped = std::size_t{32} << 20;
  std::size_t bytes = view.element_size() * view.numel();
  void* start = view.data;
  if (huge_pages && bytes >= kAlwaysMapped && std::align(kHugePage, kHugePage, start, bytes)) {
    madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
#endif
}

// Whether (N, C, ...) lies in memory as a dense (N, ..., C).
bool has_channels_innermost(const View& view) {
  if (view.sizes[1] > 1 && view.strides[1] != 1) return false;
  std::int64_t expected = view.sizes[1];
  for (std::size_t axis = view.sizes.size(); axis-- > 0;) {
    if (axis == 1) continue;
    if (view.sizes[axis] > 1 && view.strides[axis] != expected) return false;
    expected *= view.sizes[axis];
  }
  return true;
}

}  // namespace

Layout::Layout(const View& x, Axes axes) : row_axes_(axes.first(x)), x_dense_(x.dense()) {
  channels_innermost_ =
      axes.channels_first && axes.count == 1 && !x_dense_ && has_channels_innermost(x);
  for (std::size_t axis = 0; axis < x.sizes.size(); ++axis) {
    const bool row = axis < row_axes_ || (axis > 1 && channels_innermost_);
    (row                             ? shape_.rows
     : axis < row_axes_ + axes.count ? shape_.channels
                                     : shape_.inner) *= x.sizes[axis];
  }
}

std::optional<std::int64_t> Layout::row_stride(const View& view) const {
  if (channels_innermost_) {
    return has_channels_innermost(view) ? std::optional(shape_.channels) : std::nullopt;
  }
  if (!view.dense(row_axes_)) return std::nullopt;
  std::int64_t stride = 0;
  std::int64_t rows = 1;
  for (std::size_t axis = row_axes_; axis-- > 0;) {
    if (view.sizes[axis] <= 1) continue;
    if (rows == 1) stride = view.strides[axis];
    if (view.strides[axis] != stride * rows) return std::nullopt;
    rows *= view.sizes[axis];
  }
  return stride;
}

Operand Layout::read(nb::handle tensor, const View& view) const {
  if (const auto stride = row_stride(view)) return {{}, {view.data, *stride, view.dtype}};

  std::int64_t stride = shape_.channels * shape_.inner;
  nb::object source = nb::borrow(tensor);
  if (std::ranges::all_of(view.strides, [](std::int64_t step) { return step == 0; })) {
    // The gradient of a sum is one value, expanded. One row of it is enough.
    source = source.attr("as_strided")(nb::make_tuple(stride), nb::make_tuple(0));
    stride = 0;
  } else if (channels_innermost_) {
    source = source.attr("movedim")(1, -1);
  }
  nb::object copy = source.attr("detach")().attr("contiguous")();
  const void* data = view_on_any_device(copy, "a contiguous copy").data;
  return {std::move(copy), {data, stride, view.dtype}};
}

nb::object Layout::allocate(nb::handle x, const View& view, dyt_output& output) const {
  static const nb::handle in_format = torch_attribute("empty_like");
  static const nb::handle contiguous = torch_attribute("contiguous_format");
  nb::object tensor = x_dense_ || channels_innermost_
                          ? empty_like(x, view)
                          : in_format(x, nb::arg("memory_format") = contiguous);
  const View made = view_on_any_device(tensor, "the output");
  if (!made.gpu) advise_huge_pages(made);
  output = {made.data, shape_.channels * shape_.inner, made.dtype};
  return tensor;
}

bool set_huge_pages(bool enabled) { return std::exchange(huge_pages, enabled); }

}  // namespace dyt::python
