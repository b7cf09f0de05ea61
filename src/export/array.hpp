// Immutable arrays with strides, so that a transpose, a slice or a broadcast copies nothing.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <numeric>
#include <optional>
#include <stdexcept>
#include <utility>
#include <vector>

namespace dyt::exporting {

using Index = std::int64_t;
using Shape = std::vector<Index>;
using Axes = std::vector<Index>;

inline Index product(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), Index{1}, std::multiplies());
}

// A negative axis counts from the end.
inline Index axis_in(Index axis, Index rank) { return axis < 0 ? axis + rank : axis; }

Axes all_axes(Index rank);
Axes inverse_of(const Axes& order);
Shape permuted(const Shape& shape, const Axes& order);
Shape broadcast_shapes(Shape a, Shape b);
Shape dense_strides(const Shape& shape);
// Those that give the same values in another shape, if any do.
std::optional<Shape> strides_for(const Shape& wanted, const Shape& shape, const Shape& strides);

template <class T>
class Array {
 public:
  Array(Shape shape, std::shared_ptr<const T> values)
      : values_(std::move(values)), shape_(std::move(shape)), strides_(dense_strides(shape_)) {}
  Array(Shape shape, std::vector<T> values) : Array(std::move(shape), share(std::move(values))) {}
  explicit Array(const std::vector<T>& row) : Array({std::ssize(row)}, row) {}
  static Array scalar(T value) { return {{}, std::vector{value}}; }

  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] const Shape& strides() const { return strides_; }
  [[nodiscard]] Index rank() const { return std::ssize(shape_); }
  [[nodiscard]] Index size() const { return product(shape_); }
  [[nodiscard]] const T* data() const { return values_.get(); }  // its first value

  // In row-major order.
  template <class Visit>
  void for_each(Visit visit) const {
    if (size() > 0) walk(data(), 0, visit);
  }

  template <class Function>
  [[nodiscard]] auto map(Function function) const {
    std::vector<decltype(function(T()))> results;
    results.reserve(size());
    for_each([&](T value) { results.push_back(function(value)); });
    return Array<decltype(function(T()))>(shape_, std::move(results));
  }

  [[nodiscard]] std::vector<T> values() const {
    std::vector<T> all;
    all.reserve(size());
    for_each([&](T value) { all.push_back(value); });
    return all;
  }

  template <class Test>
  [[nodiscard]] bool any(Test test) const {
    bool found = false;
    for_each([&](T value) { found = found || test(value); });
    return found;
  }

  [[nodiscard]] Array dense() const {
    return strides_ == dense_strides(shape_) ? *this : Array(shape_, values());
  }

  [[nodiscard]] Array transposed(const Axes& order) const {
    return viewed(permuted(shape_, order), permuted(strides_, order));
  }

  [[nodiscard]] Array with_axes_swapped(Index a, Index b) const {
    Axes order = all_axes(rank());
    std::swap(order.at(axis_in(a, rank())), order.at(axis_in(b, rank())));
    return transposed(order);
  }

  [[nodiscard]] Array sliced(Index axis, Index start, Index count, Index step = 1) const {
    Array part = *this;
    part.values_ = {values_, data() + start * strides_.at(axis)};
    part.shape_[axis] = count;
    part.strides_[axis] *= step;
    return part;
  }

  [[nodiscard]] Array broadcast_to(const Shape& shape) const {
    if (broadcast_shapes(shape_, shape) != shape) throw std::logic_error("it cannot broadcast");
    Shape strides(shape.size() - shape_.size(), 0);
    for (Index axis = 0; axis < rank(); ++axis)
      strides.push_back(shape_[axis] == 1 ? 0 : strides_[axis]);
    return viewed(shape, strides);
  }

  [[nodiscard]] Array reshaped(const Shape& shape) const {
    if (product(shape) != size()) throw std::logic_error("a reshape must keep the size");
    const std::optional<Shape> strides = strides_for(shape, shape_, strides_);
    return strides ? viewed(shape, *strides) : Array(shape, values());
  }

 private:
  static std::shared_ptr<const T> share(std::vector<T> values) {
    const auto owner = std::make_shared<std::vector<T>>(std::move(values));
    return {owner, owner->data()};
  }

  [[nodiscard]] Array viewed(Shape shape, const Shape& strides) const {
    Array view(std::move(shape), values_);
    view.strides_ = strides;
    return view;
  }

  template <class Visit>
  void walk(const T* first, Index axis, Visit& visit) const {
    if (axis == rank()) return visit(*first);
    const Index count = shape_[axis], stride = strides_[axis];
    if (axis + 1 == rank()) {
      for (Index i = 0; i < count; ++i) visit(first[i * stride]);
    } else {
      for (Index i = 0; i < count; ++i) walk(first + i * stride, axis + 1, visit);
    }
  }

  std::shared_ptr<const T> values_;
  Shape shape_;
  Shape strides_;
};

using Reals = Array<float>;
using Integers = Array<Index>;  // also of booleans

// These broadcast.
Reals operator+(const Reals& a, const Reals& b);
Reals operator*(const Reals& a, const Reals& b);

}  // namespace dyt::exporting
