#include "graph/regions.hpp"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "graph/graph.hpp"

namespace dyt::graph {

std::int64_t stop_of(const Region& region) {
  std::int64_t last = region.start;
  for (std::size_t axis = 0; axis < region.shape.size(); ++axis) {
    last += (region.shape[axis] - 1) * region.strides[axis];
  }
  return last + 1;
}

bool is_dense(const Region& region) {
  std::vector<std::pair<std::int64_t, std::int64_t>> axes;
  for (std::size_t axis = 0; axis < region.shape.size(); ++axis) {
    if (region.shape[axis] > 1) axes.emplace_back(region.strides[axis], region.shape[axis]);
  }
  std::ranges::sort(axes);
  std::int64_t inner = 1;
  for (const auto& [stride, size] : axes) {
    if (stride != inner) return false;
    inner *= size;
  }
  return true;
}

bool overlap(const Region& first, const Region& second) {
  return first.parameter == second.parameter && first.start < stop_of(second) &&
         second.start < stop_of(first);
}

bool cover(std::vector<Region> regions, std::int64_t size) {
  std::ranges::sort(regions, {}, &Region::start);
  std::int64_t reached = 0;
  for (const Region& region : regions) {
    if (region.start <= reached) reached = std::max(reached, stop_of(region));
  }
  return reached >= size;
}

}  // namespace dyt::graph
