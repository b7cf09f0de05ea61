#include "export/affines.hpp"

namespace dyt::exporting {
namespace {

constexpr int kDeepest = 12;  // nodes, through which a gain is taken back

struct ByChannel {
  Value* x;
  Reals constant;  // one number, or one for each of x's channels
};

std::optional<ByChannel> by_channel(const Value* value, std::string_view op) {
  const Node* node = value->made_by({op});
  if (node == nullptr || !value->is_real()) return std::nullopt;
  Value *x = node->inputs[0], *other = node->inputs[1];
  if (x->is_constant()) std::swap(x, other);
  if (x->is_constant() || !other->is_constant() || x->rank() < 1) return std::nullopt;
  const Reals c = other->reals();
  const bool is_row =
      c.size() == 1 || (c.size() == c.shape().back() && c.size() == x->sizes().back());
  if (!is_row || c.rank() > x->rank()) return std::nullopt;
  return ByChannel{x, c.reshaped({c.size()})};
}

Reals zeros(Index count) { return Reals(std::vector<float>(count)); }

Reals times(const Reals& values, double factor) {
  return factor == 1 ? values : values * Reals::scalar(static_cast<float>(factor));
}

using Operands = std::vector<std::size_t>;

// The sets of a node's operands, each of which could take a gain from its output.
std::vector<Operands> ways_to_take(const Node& node, bool is_number) {
  const auto is_constant = [&](std::size_t place) { return node.inputs[place]->is_constant(); };
  if (node.op == "Add") return {{0, 1}};
  if (node.op == "Mul" && is_constant(0)) return {{0}};
  if (node.is({"Mul", "MatMul"}) && is_constant(1)) return {{1}};
  if (node.op == "MatMul" && is_number) return {{0}, {1}};
  if (node.op == "Gather" && (is_number || node.attribute("axis") == 0)) return {{0}};
  if (node.is({"Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten"}) && is_number)
    return {{0}};
  return {};
}

// The operands of its node that take the gain. Nothing unless it ends in constants alone.
std::optional<Operands> takers(const Value* value, bool is_number, int depth = kDeepest) {
  if (value->is_constant()) return Operands();
  if (depth == 0 || value->is_shared() || value->producer == nullptr) return std::nullopt;
  const auto can_take = [&](std::size_t place) {
    return takers(value->producer->inputs[place], is_number, depth - 1).has_value();
  };
  for (const Operands& places : ways_to_take(*value->producer, is_number)) {
    if (std::ranges::all_of(places, can_take)) return places;
  }
  return std::nullopt;
}

Value* scaled(Graph& graph, const Value* value, const Reals& gain) {
  const bool is_number = gain.size() == 1;
  if (value->is_constant())
    return graph.constant(value->reals() * (is_number ? gain.reshaped({}) : gain));
  Values inputs = value->producer->inputs;
  for (const std::size_t place : takers(value, is_number).value_or(Operands()))
    inputs[place] = scaled(graph, inputs[place], gain);
  return graph.repeat(*value->producer, inputs);
}

}  // namespace

Value* Linear::add_to(Graph& graph, const Value* like) const {
  Value* y = graph.add("MatMul", {x, graph.constant(matrix)}, like);
  if (!bias.any([](float each) { return each != 0; })) return y;
  return graph.add("Add", {y, graph.constant(bias)}, like);
}

std::optional<Linear> linear_at(Value* value) {
  const std::optional<ByChannel> biased = by_channel(value, "Add");
  const Node* node = (biased ? biased->x : value)->made_by({"MatMul"});
  if (node == nullptr || (biased && biased->x->is_shared())) return std::nullopt;
  if (!node->inputs[1]->is_constant() || !node->inputs[1]->is_real()) return std::nullopt;
  const Reals matrix = node->inputs[1]->reals();
  if (matrix.rank() != 2) return std::nullopt;
  const Reals none = zeros(matrix.shape()[1]);
  return Linear{node->inputs[0], matrix, biased ? none + biased->constant : none};
}

Value* gemm_as_product(Graph& graph, Node& node) {
  if (node.op != "Gemm" || node.attribute("transA") != 0 || !node.inputs[1]->is_constant())
    return nullptr;
  const Value* offset = node.optional_input(2);
  if (offset != nullptr && (!offset->is_constant() || offset->reals().rank() > 1)) return nullptr;
  Reals matrix = times(node.inputs[1]->reals(), node.attribute<double>("alpha", 1));
  if (node.attribute("transB") != 0) matrix = matrix.transposed({1, 0});
  Reals bias = zeros(matrix.shape()[1]);
  if (offset != nullptr) bias = bias + times(offset->reals(), node.attribute<double>("beta", 1));
  return Linear{node.inputs[0], matrix, bias}.add_to(graph, node.output());
}

Value* product_as_gemm(Graph& graph, Node& node) {
  const Value* y = node.output();
  const std::optional<Linear> layer = node.op == "Add" ? linear_at(node.output()) : std::nullopt;
  if (!layer || layer->x->rank() < 1) return nullptr;
  const auto gemm = [&](Value* rows) {
    Value* weight = graph.constant(layer->matrix.transposed({1, 0}));
    return graph.add("Gemm", {rows, weight, graph.constant(layer->bias)}, nullptr, {{"transB", 1}});
  };
  if (layer->x->rank() == 2) return gemm(layer->x);
  Value* rows = gemm(graph.add("Reshape", {layer->x, graph.sizes({-1, layer->inputs()})}));
  if (y->is_static()) return graph.add("Reshape", {rows, graph.sizes(y->sizes())});
  const Values sizes{graph.add("Shape", {layer->x}, nullptr, {{"end", -1}}),
                     graph.sizes({layer->outputs()})};
  return graph.add("Reshape", {rows, graph.add("Concat", sizes, nullptr, {{"axis", 0}})});
}

Value* unflatten_product(Graph& graph, Node& node) {
  if (node.op != "Reshape" || node.inputs[0]->is_shared() || node.output()->rank() < 1)
    return nullptr;
  std::optional<Linear> layer = linear_at(node.inputs[0]);
  if (!layer) return nullptr;
  const Node* flattening = layer->x->made_by({"Reshape"});
  Shape wanted = node.output()->sizes();
  if (flattening == nullptr || std::ranges::count(wanted, kUnknownSize) > 0) return nullptr;
  wanted.back() = layer->inputs();
  layer->x = flattening->inputs[0];
  return layer->x->shape == wanted ? layer->add_to(graph, node.output()) : nullptr;
}

Value* divide_by_multiplying(Graph& graph, Node& node) {
  if (!node.output()->is_real()) return nullptr;
  if (node.op == "Neg") return graph.add("Mul", {node.inputs[0], graph.number(-1)});
  if (node.op != "Div" || !node.inputs[1]->is_constant()) return nullptr;
  const Reals inverse = node.inputs[1]->reals().map([](float divisor) { return 1 / divisor; });
  return graph.add("Mul", {node.inputs[0], graph.constant(inverse)});
}

Value* fold_into_reader(Graph& graph, Node& node, const Multiply& multiply) {
  const std::optional<Linear> layer = node.op == "MatMul" ? linear_at(node.output()) : std::nullopt;
  if (!layer) return nullptr;
  if (const std::optional<ByChannel> offset = by_channel(layer->x, "Add")) {
    const Reals bias = multiply(offset->constant.broadcast_to({1, layer->inputs()}), layer->matrix);
    return Linear{offset->x, layer->matrix, bias.reshaped({layer->outputs()})}.add_to(
        graph, node.output());
  }
  if (const std::optional<ByChannel> gain = by_channel(layer->x, "Mul")) {
    const Reals column = gain->constant.reshaped({gain->constant.size(), 1});
    return graph.add("MatMul", {gain->x, graph.constant(layer->matrix * column)});
  }
  const std::optional<Linear> first = linear_at(layer->x);
  if (!first || layer->x->is_shared()) return nullptr;
  if (first->inputs() * layer->outputs() > first->matrix.size() + layer->matrix.size())
    return nullptr;
  return graph.add("MatMul", {first->x, graph.constant(multiply(first->matrix, layer->matrix))});
}

Value* join_offsets(Graph& graph, Node& node) {
  if (node.op != "Add") return nullptr;
  if (const auto outer = by_channel(node.output(), "Add"); outer && !outer->x->is_shared()) {
    const std::optional<ByChannel> inner = by_channel(outer->x, "Add");
    if (!inner) return nullptr;
    return graph.add("Add", {inner->x, graph.constant(inner->constant + outer->constant)});
  }
  for (const int side : {0, 1}) {
    Value *branch = node.inputs[side], *other = node.inputs[1 - side];
    std::optional<Linear> layer = linear_at(branch);
    const std::optional<ByChannel> shortcut = by_channel(other, "Add");
    if (!layer || !shortcut || linear_at(other) || branch->is_shared()) continue;
    layer->bias = layer->bias + shortcut->constant;
    return graph.add("Add", {layer->add_to(graph, branch), shortcut->x});
  }
  return nullptr;
}

Value* fold_into_writers(Graph& graph, Node& node) {
  const std::optional<ByChannel> gain = by_channel(node.output(), "Mul");
  if (!gain || !takers(gain->x, gain->constant.size() == 1)) return nullptr;
  return scaled(graph, gain->x, gain->constant);
}

}  // namespace dyt::exporting
