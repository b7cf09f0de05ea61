#include <gtest/gtest.h>

#include <random>

#include "export/views.hpp"

namespace dyt::exporting {
namespace {

// The oracle: each value by its coordinates, with no strides.
struct Plain {
  Shape shape;
  std::vector<std::int32_t> values;

  template <class Source>
  [[nodiscard]] Plain remapped(const Shape& sizes, Source source_of) const {
    Plain result{sizes, {}};
    for (Index place = 0; place < product(sizes); ++place) {
      Shape at(sizes.size());
      Index rest = place, from = 0;
      for (Index axis = std::ssize(sizes) - 1; axis >= 0; rest /= sizes[axis--])
        at[axis] = rest % sizes[axis];
      const Shape source = source_of(at);
      for (std::size_t axis = 0; axis < shape.size(); ++axis)
        from = from * shape[axis] + source[axis];
      result.values.push_back(values.at(from));
    }
    return result;
  }
  [[nodiscard]] Plain transposed(const Axes& order) const {
    Shape sizes;
    for (const Index axis : order) sizes.push_back(shape[axis]);
    return remapped(sizes, [&](const Shape& at) {
      Shape source(at.size());
      for (std::size_t i = 0; i < at.size(); ++i) source[order[i]] = at[i];
      return source;
    });
  }
  [[nodiscard]] Plain sliced(const Shape& starts, const Shape& sizes) const {
    return remapped(sizes, [&](Shape at) {
      for (std::size_t i = 0; i < at.size(); ++i) at[i] += starts[i];
      return at;
    });
  }
};

struct Moved {
  Plain source, wanted;
  Places found;
  bool is_cut = false;
};

Moved slice_of_a_transpose(std::mt19937& random) {
  const auto below = [&](Index count) { return static_cast<Index>(random() % count); };
  Shape shape(1 + below(5));
  for (Index& size : shape) size = 1 + below(4);
  const Plain source{shape, places_in(shape).values()};
  Axes order = all_axes(std::ssize(shape));
  std::ranges::shuffle(order, random);
  Places found = places_in(shape).transposed(order);
  Shape starts, sizes;
  for (Index axis = 0; axis < found.rank(); ++axis) {
    starts.push_back(below(found.shape()[axis]));
    sizes.push_back(found.shape()[axis] - starts.back());
    found = found.sliced(axis, starts.back(), sizes.back());
  }
  return {source, source.transposed(order).sliced(starts, sizes), found,
          std::ranges::max(starts) > 0};
}

TEST(Views, AnySliceOfATransposeIsOneSliceAndOneTranspose) {
  std::mt19937 random(0);
  int routes = 0;
  for (int trial = 0; trial < 500; ++trial) {
    const auto [source, wanted, found, is_cut] = slice_of_a_transpose(random);
    const std::optional<Route> route = route_to(found, product(source.shape));
    if (!route) {  // Then the translation gathers, which is right for any view.
      EXPECT_TRUE(is_cut);
      continue;
    }
    const Plain reshaped{route->shape, source.values};
    EXPECT_EQ(reshaped.sliced(route->starts, route->sizes).transposed(route->order).values,
              wanted.values);
    ++routes;
  }
  EXPECT_GT(routes, 250);
}

TEST(Array, AReshapeOfAnyViewKeepsTheOrderOfItsValues) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 500; ++trial) {
    const Moved moved = slice_of_a_transpose(random);
    Shape shape{1};
    for (Index left = moved.found.size(); left > 1;) {
      const Index size = 1 + static_cast<Index>(random() % left);
      if (left % size != 0) continue;
      shape.push_back(size);
      left /= size;
    }
    EXPECT_EQ(moved.found.reshaped(shape).values(), moved.wanted.values);
  }
}

TEST(Array, AReshapeKeepsABroadcastWhereItCan) {
  const Places repeated = places_in({1, 6}).broadcast_to({4, 6});
  EXPECT_EQ(without_repeats(repeated.reshaped({2, 2, 1, 2, 3})).shape(), (Shape{1, 1, 1, 2, 3}));
  EXPECT_EQ(without_repeats(repeated.reshaped({8, 3})).shape(), (Shape{8, 3}));
}

TEST(Views, AGatherTakesNegativeIndicesAndRefusesThoseOutOfRange) {
  const Places rows = places_in({2, 3});
  EXPECT_EQ(taken(rows, Integers(Shape{-1, 0}), 1).values(), (std::vector{2, 0, 5, 3}));
  EXPECT_THROW(taken(rows, Integers::scalar(3), 1), std::invalid_argument);
}

}  // namespace
}  // namespace dyt::exporting
