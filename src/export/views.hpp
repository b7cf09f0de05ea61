// A tensor that has only been moved about, as the place in its source of each of its values.
//
// Reshapes, slices and transposes then cost nothing until an operator needs the result, and any
// chain of them becomes one of each at most.
#pragma once

#include "export/array.hpp"

namespace dyt::exporting {

using Places = Array<std::int32_t>;

// Those of a tensor that has not been moved.
Places places_in(const Shape& shape);

// With a size of 1 on each axis along which it only repeats.
Places without_repeats(Places places);

// Its axes as they lie in the source, from the outermost. Those of size 1 stay put.
Axes order_in_source(const Places& places);

// As ONNX's Gather.
Places taken(const Places& places, const Integers& indices, Index axis);

// Reshape the source to `shape`, take `sizes` from `starts`, and transpose that by `order`.
struct Route {
  Shape shape;
  Shape starts;
  Shape sizes;
  Axes order;
};

// Nothing if the places are no regular grid.
std::optional<Route> route_to(const Places& places, Index source_size);

}  // namespace dyt::exporting
