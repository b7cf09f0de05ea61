// Says why an operator of a quantised file does not run in 8 bits.
#pragma once

#include "export/onnx_graph.hpp"

namespace dyt::exporting {

struct Leftover {
  std::string op;
  std::string precision;
  std::string node;  // of the float graph, which it was made from
};

struct LeftoverGroup {
  std::string precision;
  std::string reason;
  std::vector<std::pair<std::string, int>> operators;  // with how many there are of each
};

// The values that come from a float input, or from the rows of a table.
std::set<const Value*> activations_in(Graph& graph);

// In the order of their first operators. `graph` is the float one.
std::vector<LeftoverGroup> explain(Graph& graph, const std::vector<Leftover>& leftovers);

}  // namespace dyt::exporting
