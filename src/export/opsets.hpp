// Writes the operators that older toolchains lack with those that they have.
#pragma once

#include "export/onnx_graph.hpp"

namespace dyt::exporting {

// From opset 20 down to 17. ONNX's own converter has no way down for Gelu or Split.
void lower_to_opset(Graph& graph, int opset);

}  // namespace dyt::exporting
