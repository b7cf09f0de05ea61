#include "export/layouts.hpp"

#include "export/affines.hpp"

namespace dyt::exporting {
namespace {

Linear part_of(const Linear& layer, Index start, Index size) {
  return {layer.x, layer.matrix.sliced(1, start, size), layer.bias.sliced(0, start, size)};
}

void split_along_channels(Graph& graph, const Node& split) {
  Value* whole = split.inputs[0];
  const std::optional<Linear> layer = linear_at(whole);
  const Index rank = whole->rank();
  if (!layer || rank < 1 || axis_in(split.attribute("axis"), rank) != rank - 1) return;
  Index start = 0;
  for (Value* part : Values(split.outputs)) {
    const Index size = part->sizes().back();
    graph.replace(part, part_of(*layer, start, size).add_to(graph, part));
    start += size;
  }
}

// As in timm: the output is cut into (parts, heads, channels), and the parts come first.
Value* split_after_transpose(Graph& graph, const Node& squeeze) {
  const auto source = [](const Node* node, std::string_view op) {
    return node != nullptr ? node->inputs[0]->made_by({op}) : nullptr;
  };
  const Node *picked = source(&squeeze, "Slice"), *turned = source(picked, "Transpose");
  const Node* cut = source(turned, "Reshape");
  if (cut == nullptr || turned->attribute<Axes>("perm") != Axes{2, 0, 3, 1, 4}) return nullptr;
  const std::optional<Linear> layer = linear_at(cut->inputs[0]);
  if (!layer || layer->x->rank() != 3) return nullptr;
  const Shape sizes(cut->output()->sizes().begin() + 2, cut->output()->sizes().end());
  if (std::ranges::min(sizes) < 0 || product(sizes) != layer->outputs()) return nullptr;
  const Value *starts = picked->inputs[1], *axes = picked->optional_input(3);
  if (!starts->is_constant() || starts->integers().size() != 1) return nullptr;
  if (axes != nullptr && !(axes->is_constant() && axes->integers().values() == Axes{0}))
    return nullptr;
  const Index part = *starts->integers().data(), width = sizes[1] * sizes[2];
  if (part < 0 || part >= sizes[0]) return nullptr;

  const Shape& tokens = layer->x->sizes();
  const Value flat{"", kFloat, Shape{tokens[0], tokens[1], width}};
  const Value by_head{"", kFloat, Shape{tokens[0], tokens[1], sizes[1], sizes[2]}};
  Value* y = part_of(*layer, part * width, width).add_to(graph, &flat);
  y = graph.add("Reshape", {y, graph.sizes({0, 0, sizes[1], sizes[2]})}, &by_head);
  return graph.add("Transpose", {y}, nullptr, {{"perm", Axes{0, 2, 1, 3}}});
}

bool works_by_token(const Node& node) {
  if (!node.is({"Add", "Mul", "Tanh", "Sigmoid", "Gelu", "Relu", "Erf", "LayerNormalization",
                "MatMul"}) ||
      node.attribute("axis", -1) != -1 || node.output()->rank() != 3) {
    return false;
  }
  if (node.op == "MatMul") return node.inputs[0]->rank() == 3 && node.inputs[1]->rank() == 2;
  return std::ranges::all_of(node.inputs, [&](const Value* x) {
    if (x == nullptr || x->rank() == 0 || x->rank() == 1) return true;
    return x->rank() == 3 && x->sizes()[1] == node.output()->sizes()[1];
  });
}

Value* without_tokens(Value* value) {
  if (value->shape) value->shape->erase(value->shape->begin() + 1);
  return value;
}

}  // namespace

Value* join_transposes(Graph& graph, Node& node) {
  const Node* first = node.op == "Transpose" ? node.inputs[0]->made_by({"Transpose"}) : nullptr;
  if (first == nullptr) return nullptr;
  const Axes order = permuted(first->attribute<Axes>("perm"), node.attribute<Axes>("perm"));
  return graph.add("Transpose", first->inputs, nullptr, {{"perm", order}});
}

Value* split_fused_layer(Graph& graph, Node& node) {
  if (node.op == "Split") split_along_channels(graph, node);
  return node.op == "Squeeze" ? split_after_transpose(graph, node) : nullptr;
}

Value* pick_token_early(Graph& graph, Node& node) {
  if (node.op != "Gather" || node.attribute("axis") != 1) return nullptr;
  Value *x = node.inputs[0], *index = node.inputs[1];
  if (!index->is_constant() || index->integers().rank() != 0 || x->rank() != 3) return nullptr;

  // A node is moved if all that read it are.
  std::set<const Node*> moved{&node};
  const std::vector<Node*> nodes = graph.nodes();
  std::for_each(nodes.rbegin(), nodes.rend(), [&](const Node* each) {
    const std::vector<Node*> readers = each->output()->readers();
    const auto is_moved = [&](const Node* reader) { return moved.contains(reader); };
    if (works_by_token(*each) && !readers.empty() && std::ranges::all_of(readers, is_moved))
      moved.insert(each);
  });
  if (!moved.contains(x->producer)) return nullptr;

  std::map<const Value*, Value*> rows;
  const auto row_of = [&](Value* value) {
    if (value == nullptr || value->rank() != 3) return value;
    if (!rows.contains(value))
      rows[value] = without_tokens(graph.add("Gather", {value, index}, value, {{"axis", 1}}));
    return rows[value];
  };
  for (const Node* each : nodes) {
    if (each == &node || !moved.contains(each)) continue;
    Values inputs = each->inputs;
    std::ranges::transform(inputs, inputs.begin(), row_of);
    rows[each->output()] = without_tokens(graph.repeat(*each, inputs));
  }
  return rows.at(x);
}

}  // namespace dyt::exporting
