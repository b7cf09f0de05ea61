// What goes before and after a quantiser that writes QuantizeLinear and DequantizeLinear.
#pragma once

#include "export/leftovers.hpp"
#include "export/preparation.hpp"

namespace dyt::exporting {

struct QdqPlan {
  std::vector<std::string> nodes;  // to quantise
  std::map<std::string, Range> ranges;
};

void watch_ranges(Graph& graph);
QdqPlan plan_qdq(Graph& graph, const Preparation& preparation, const Observations& ranges);

// These take the quantiser's graph.
void skip_needless_dequantising(Graph& graph);
// Arithmetic on sizes and indices is in wider integers, and is not listed.
std::vector<Leftover> not_in_8_bits(Graph& graph);

}  // namespace dyt::exporting
