// Folds constant gains and offsets into the linear layers beside them, so that fewer are rounded.
#pragma once

#include "export/onnx_graph.hpp"

namespace dyt::exporting {

// The product of two matrices, which the front end's BLAS supplies.
using Multiply = std::function<Reals(const Reals&, const Reals&)>;

// A MatMul with a constant matrix, and then perhaps an Add of its bias.
struct Linear {
  Value* x;
  Reals matrix;  // inputs x outputs
  Reals bias;

  [[nodiscard]] Index inputs() const { return matrix.shape()[0]; }
  [[nodiscard]] Index outputs() const { return matrix.shape()[1]; }
  Value* add_to(Graph& graph, const Value* like) const;
};

// The one whose output this is.
std::optional<Linear> linear_at(Value* value);

// Each of these is a Rule.
Value* gemm_as_product(Graph& graph, Node& node);
// ONNX has a bias only in Gemm, and that works on rows.
Value* product_as_gemm(Graph& graph, Node& node);
// GPT-2 flattens the tokens before each linear layer, and unflattens them after it.
Value* unflatten_product(Graph& graph, Node& node);
Value* divide_by_multiplying(Graph& graph, Node& node);
// A DyT's weight and bias, or a whole linear layer, into the linear layer that reads it.
Value* fold_into_reader(Graph& graph, Node& node, const Multiply& multiply);
// Two in a row; or that of a post-norm block's shortcut, which its linear layer takes.
Value* join_offsets(Graph& graph, Node& node);
// A gain, such as alpha or attention's factor, into the constants that made its operand.
Value* fold_into_writers(Graph& graph, Node& node);

}  // namespace dyt::exporting
