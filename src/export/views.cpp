#include "export/views.hpp"

#include <cstdlib>
#include <limits>

namespace dyt::exporting {
namespace {

struct Run {
  Index step;
  Index count;

  bool operator==(const Run&) const = default;
};

// The places as nested runs of even steps, from the outermost.
std::optional<std::vector<Run>> runs_of(const std::vector<std::int32_t>& places) {
  std::vector<Run> runs;
  for (Index spacing = 1, left = std::ssize(places); left > 1;) {
    const auto step_to = [&](Index i) { return places[i * spacing] - places[(i - 1) * spacing]; };
    Run run{step_to(1), 2};
    while (run.count < left && step_to(run.count) == run.step) ++run.count;
    if (run.step <= 0 || left % run.count != 0) return std::nullopt;
    for (Index start = 0; start < left; start += run.count) {
      for (Index i = start + 1; i < start + run.count; ++i) {
        if (step_to(i) != run.step) return std::nullopt;
      }
    }
    runs.insert(runs.begin(), run);
    spacing *= run.count;
    left /= run.count;
  }
  return runs;
}

}  // namespace

Places places_in(const Shape& shape) {
  if (product(shape) > std::numeric_limits<std::int32_t>::max())
    throw std::invalid_argument("LiteRT takes no tensor of over 2 billion values");
  std::vector<std::int32_t> places(product(shape));
  std::iota(places.begin(), places.end(), 0);
  return {shape, std::move(places)};
}

Places without_repeats(Places places) {
  for (Index axis = 0; axis < places.rank(); ++axis) {
    if (places.strides()[axis] == 0) places = places.sliced(axis, 0, 1);
  }
  return places;
}

Axes order_in_source(const Places& places) {
  const auto is_long = [&](Index axis) { return places.shape()[axis] > 1; };
  Axes order = all_axes(places.rank()), sorted;
  std::ranges::copy_if(order, std::back_inserter(sorted), is_long);
  std::ranges::stable_sort(sorted, std::greater(), [&](Index axis) {
    return std::abs(places.data()[places.strides()[axis]] - *places.data());
  });
  auto next = sorted.begin();
  for (Index& axis : order) axis = is_long(axis) ? *next++ : axis;
  return order;
}

Places taken(const Places& places, const Integers& indices, Index axis) {
  const Shape& old = places.shape();
  const Index count = old.at(axis);
  Shape shape(old.begin(), old.begin() + axis);
  const Index outer = product(shape), inner = product({old.begin() + axis + 1, old.end()});
  const Places rows = places.reshaped({outer, count, inner});
  std::vector<std::int32_t> found;
  for (Index row = 0; row < outer; ++row) {
    indices.for_each([&](Index index) {
      if (index < -count || index >= count) throw std::invalid_argument("an index is out of range");
      const Places part = rows.sliced(0, row, 1).sliced(1, axis_in(index, count), 1);
      part.for_each([&](std::int32_t place) { found.push_back(place); });
    });
  }
  shape.insert(shape.end(), indices.shape().begin(), indices.shape().end());
  shape.insert(shape.end(), old.begin() + axis + 1, old.end());
  return {shape, std::move(found)};
}

std::optional<Route> route_to(const Places& places, Index source_size) {
  const std::optional<std::vector<Run>> runs = runs_of(places.values());
  if (!runs || places.size() == 0) return std::nullopt;
  std::vector<Run> grid = *runs;
  if (std::ranges::count(grid, 1, &Run::step) == 0) grid.push_back({1, 1});
  std::ranges::sort(grid, std::greater(), [](Run run) { return std::pair(run.step, run.count); });
  Route route;
  Index span = source_size;
  for (const auto [step, count] : grid) {
    const Index start = *places.data() % span / step;
    if (span % step != 0 || start + count > span / step) return std::nullopt;
    route.shape.push_back(span / step);
    route.starts.push_back(start);
    route.sizes.push_back(count);
    span = step;
  }
  for (const Run& run : *runs) route.order.push_back(std::ranges::find(grid, run) - grid.begin());
  if (grid.size() > runs->size()) route.order.push_back(std::ssize(*runs));
  return route;
}

}  // namespace dyt::exporting
