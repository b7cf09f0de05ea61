// For front ends whose tensors have many axes: what the shape of a parameter says of the form.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

namespace dyt::detail {

// The `count` axes of x, from `first` on, that are its channels.
struct ChannelAxes {
  using Sizes = std::span<const std::int64_t>;

  Sizes x;
  std::size_t first;
  std::size_t count;

  [[nodiscard]] bool is_per_channel(Sizes sizes) const {
    return std::ranges::equal(sizes, x.subspan(first, count));
  }

  // Such as (batch, 1, channels), or in an image (batch, channels, 1, 1). A batch of 1 serves all.
  [[nodiscard]] bool is_per_example(Sizes sizes) const {
    if (first == 0 || sizes.size() != x.size() || (sizes[0] != x[0] && sizes[0] != 1)) return false;
    for (std::size_t axis = 1; axis < x.size(); ++axis) {
      if (sizes[axis] != (axis >= first && axis < first + count ? x[axis] : 1)) return false;
    }
    return true;
  }
};

// The stride that a dyt_form takes for a parameter with values for each example. Nothing if the
// kernels cannot read them in place, or would give one gradient where several are wanted.
inline std::optional<std::int64_t> example_stride(ChannelAxes::Sizes sizes,
                                                  ChannelAxes::Sizes strides) {
  std::int64_t expected = 1;
  for (std::size_t axis = sizes.size(); axis-- > 1;) {
    if (sizes[axis] > 1 && strides[axis] != expected) return std::nullopt;
    expected *= sizes[axis];
  }
  if (sizes[0] <= 1) return 0;
  return strides[0] > 0 ? std::optional(strides[0]) : std::nullopt;
}

}  // namespace dyt::detail
