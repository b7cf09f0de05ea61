#include "export/array.hpp"

namespace dyt::exporting {
namespace {

template <class Combine>
Reals combined(const Reals& a, const Reals& b, Combine combine) {
  const Shape shape = broadcast_shapes(a.shape(), b.shape());
  std::vector<float> values = a.broadcast_to(shape).values();
  float* next = values.data();
  b.broadcast_to(shape).for_each([&](float other) {
    *next = combine(*next, other);
    ++next;
  });
  return {shape, std::move(values)};
}

}  // namespace

Axes all_axes(Index rank) {
  Axes axes(rank);
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

Axes inverse_of(const Axes& order) {
  Axes inverse(order.size());
  for (Index place = 0; place < std::ssize(order); ++place) inverse.at(order[place]) = place;
  return inverse;
}

Shape permuted(const Shape& shape, const Axes& order) {
  Shape result;
  for (const Index axis : order) result.push_back(shape.at(axis));
  return result;
}

Shape broadcast_shapes(Shape a, Shape b) {
  if (a.size() < b.size()) a.swap(b);
  b.insert(b.begin(), a.size() - b.size(), 1);
  for (std::size_t axis = 0; axis < a.size(); ++axis) {
    if (a[axis] == 1) a[axis] = b[axis];
    if (b[axis] != 1 && b[axis] != a[axis]) throw std::logic_error("the shapes do not broadcast");
  }
  return a;
}

Shape dense_strides(const Shape& shape) {
  Shape strides(shape.size());
  std::exclusive_scan(shape.rbegin(), shape.rend(), strides.rbegin(), Index{1}, std::multiplies());
  return strides;
}

// From the last axis on, each run of axes that is evenly spaced is divided among the new axes.
std::optional<Shape> strides_for(const Shape& wanted, const Shape& shape, const Shape& strides) {
  if (product(shape) == 0) return dense_strides(wanted);
  Shape found(wanted.size());
  Index axis = std::ssize(shape), left = 1, step = 1;  // of the run that is being divided
  for (Index place = std::ssize(wanted) - 1; place >= 0; --place) {
    while (left % wanted[place] != 0) {
      if (shape[--axis] == 1) continue;
      if (left == 1) step = strides[axis];
      if (strides[axis] != step * left) return std::nullopt;
      left *= shape[axis];
    }
    found[place] = step;
    step *= wanted[place];
    left /= wanted[place];
  }
  return found;
}

Reals operator+(const Reals& a, const Reals& b) { return combined(a, b, std::plus()); }
Reals operator*(const Reals& a, const Reals& b) { return combined(a, b, std::multiplies()); }

}  // namespace dyt::exporting
