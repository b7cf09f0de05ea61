// Which elements of a parameter a view takes.
#pragma once

#include <cstdint>
#include <vector>

#include "graph/graph.hpp"

namespace dyt::graph {

// One past its last element.
std::int64_t stop_of(const Region& region);

// Whether it takes each element between its start and its stop, and each once.
bool is_dense(const Region& region);

// Of the spans from start to stop, in the same parameter.
bool overlap(const Region& first, const Region& second);
bool cover(std::vector<Region> regions, std::int64_t size);

}  // namespace dyt::graph
