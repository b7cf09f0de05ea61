#include "padding/masks.hpp"

#include <algorithm>
#include <numeric>
#include <stdexcept>

namespace dyt::padding {
namespace {

using Form = Layout::Form;

// is_real(i, j) gets a token's places on the layout's two axes.
template <class Test>
Flags for_tokens(const Layout& layout, const Shape& shape, Test is_real) {
  const auto size_from = [&](Index axis) {
    return std::accumulate(shape.begin() + axis, shape.end(), Index{1}, std::multiplies());
  };
  const Index i = layout.examples, j = layout.positions;
  const Index i_stride = size_from(i + 1), j_stride = size_from(j + 1);
  Flags flags(size_from(0));
  for (Index token = 0; token < std::ssize(flags); ++token)
    flags[token] = is_real(token / i_stride % shape[i], token / j_stride % shape[j]);
  return flags;
}

}  // namespace

const Mask& Masks::of(const Layout& layout) const {
  const auto found = std::ranges::find(masks_, layout.mask, &Mask::name);
  if (found == masks_.end()) throw std::logic_error("the batch has no mask " + layout.mask);
  return *found;
}

std::optional<Flags> Masks::flags(const Layout& layout, const Shape& shape,
                                  bool added_are_real) const {
  const Mask& mask = of(layout);
  const Index rows = shape.at(layout.examples), length = shape.at(layout.positions);
  if (layout.examples == layout.positions) {
    if (rows != std::ssize(mask.real)) return std::nullopt;
    return for_tokens(layout, shape, [&](Index place, Index) {
      if (layout.form == Form::by_example) return mask.real[place];
      return mask.real[place % mask.examples * mask.positions + place / mask.examples];
    });
  }
  if (rows % mask.examples != 0) return std::nullopt;
  const Index heads = rows / mask.examples;  // They may be folded into the examples.
  const Index added = length - mask.positions;
  if ((added < 0) != (layout.form == Form::frames)) return std::nullopt;
  if (layout.form == Form::frames) {
    const std::optional<Flags> frames = frames_ ? frames_(mask.name, length) : std::nullopt;
    if (!frames) return std::nullopt;
    return for_tokens(layout, shape, [&](Index row, Index frame) {
      return frames->at(row / heads * length + frame);
    });
  }
  return for_tokens(layout, shape, [&](Index row, Index place) -> bool {
    const Index position = layout.form == Form::end ? place - added : place;
    if (position < 0) return true;
    return position < mask.positions ? mask.real[row / heads * mask.positions + position]
                                     : added_are_real;
  });
}

std::vector<Placed> Masks::layouts(const Shape& shape) const {
  const std::vector on_one_axis{Form::by_example, Form::by_position};
  const std::vector on_two_axes{Form::start, Form::end, Form::frames};
  const Index rank = std::ssize(shape);
  std::vector<Placed> found;
  for (const Mask& mask : masks_) {
    for (Index axes = 0; axes < rank * rank; ++axes) {
      const Index i = axes / rank, j = axes % rank;
      for (const Form form : i == j ? on_one_axis : on_two_axes) {
        const Layout layout{mask.name, i, j, form};
        const std::optional<Flags> real = flags(layout, shape);
        if (real && std::ranges::count(*real, false) > 0) found.push_back({layout, *real});
      }
    }
  }
  return found;
}

bool Masks::adds_tokens(const Layout& layout, const Shape& shape) const {
  const bool is_longer = shape.at(layout.positions) > of(layout).positions;
  return is_longer && (layout.form == Form::start || layout.form == Form::end);
}

std::optional<Flags> Masks::of_output(const Shape& shape, bool decodes, bool is_batch_first) const {
  std::vector<Placed> fitting = layouts(shape);
  std::erase_if(fitting, [&](const Placed& each) {
    const bool is_of_decoder = of(each.layout).stream == Mask::Stream::decoder;
    return is_of_decoder != decodes || adds_tokens(each.layout, shape);
  });
  if (fitting.empty()) return std::nullopt;
  const auto is_turned = [&](const Placed& each) {
    return (each.layout.examples > each.layout.positions) == is_batch_first;
  };
  return std::ranges::min(fitting, {}, is_turned).real;
}

}  // namespace dyt::padding
