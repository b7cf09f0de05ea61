// Rules that move less data about, since an NPU can spend more on that than on its products.
#pragma once

#include "export/onnx_graph.hpp"

namespace dyt::exporting {

// Each of these is a Rule.
Value* join_transposes(Graph& graph, Node& node);
// Queries, keys and values each get a layer, and so a scale, of their own.
Value* split_fused_layer(Graph& graph, Node& node);
// Where a head reads one token, what works on each token by itself runs for that one alone. The
// ranges of those tensors then suit that token too.
Value* pick_token_early(Graph& graph, Node& node);

}  // namespace dyt::exporting
