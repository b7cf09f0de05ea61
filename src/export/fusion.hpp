// Fuses the residual addition and the bias before each DyT node into an AddDyT node. ONNX Runtime
// does the same for a LayerNormalization, but knows nothing of our nodes.
#pragma once

#include "export/onnx_graph.hpp"

namespace dyt::exporting {

// `masks` names the inputs that are padding masks.
void absorb_additions(Graph& graph, const std::set<std::string>& masks);

}  // namespace dyt::exporting
