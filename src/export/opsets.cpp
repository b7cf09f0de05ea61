#include "export/opsets.hpp"

#include <cmath>
#include <numbers>

namespace dyt::exporting {
namespace {

// In the order in which toolchains recognise it.
Value* spell_out_gelu(Graph& graph, Node& node) {
  if (node.op != "Gelu") return nullptr;
  Value* x = node.inputs[0];
  const auto with = [&](const char* op, Value* operand, double number) {
    Value* constant = graph.number(number);
    return graph.add(
        op, {operand, x->type == kFloat ? constant : graph.add("CastLike", {constant, x})});
  };
  Value* curve = nullptr;
  if (node.attribute<std::string>("approximate") == "tanh") {
    Value* cubic = graph.add("Add", {x, with("Mul", with("Pow", x, 3), 0.044715)});
    curve = graph.add("Tanh", {with("Mul", cubic, std::sqrt(2 / std::numbers::pi))});
  } else {
    curve = graph.add("Erf", {with("Div", x, std::numbers::sqrt2)});
  }
  return with("Mul", graph.add("Mul", {x, with("Add", curve, 1)}), 0.5);
}

Value* axes_as_attribute(Graph& graph, Node& node) {
  if (!node.op.starts_with("Reduce") || node.op == "ReduceSum") return nullptr;
  const Value* axes = node.optional_input(1);
  if (axes == nullptr || !axes->is_constant() || axes->integers().size() == 0) return nullptr;
  const Attributes attributes{{"axes", axes->integers().values()},
                              {"keepdims", node.attribute("keepdims", 1)}};
  return graph.add(node.op, {node.inputs[0]}, nullptr, attributes);
}

// An older Split makes equal parts by itself, and takes the sizes of others.
Value* split_by_sizes(Graph& graph, Node& node) {
  if (node.op != "Split" || !node.attributes.contains("num_outputs")) return nullptr;
  const Index axis = node.attribute("axis");
  Shape sizes;
  for (const Value* part : node.outputs)
    sizes.push_back(part->sizes().at(axis_in(axis, part->rank())));
  Values inputs{node.inputs[0]};
  if (std::ranges::min(sizes) >= 0) inputs.push_back(graph.sizes(sizes));
  graph.add_writer("Split", inputs, node.outputs, {{"axis", axis}});
  return nullptr;
}

}  // namespace

void lower_to_opset(Graph& graph, int opset) {
  if (opset < 20) graph.apply({spell_out_gelu});
  if (opset < 18) graph.apply({axes_as_attribute, split_by_sizes});
}

}  // namespace dyt::exporting
