#include "export/qdq.hpp"

#include "export/attention.hpp"

namespace dyt::exporting {
namespace {

constexpr std::string_view kQuantise = "QuantizeLinear", kDequantise = "DequantizeLinear";

std::vector<Node*> nodes_with_integer_forms(Graph& graph) {
  const std::set<const Value*> activations = activations_in(graph);
  std::vector<Node*> nodes = graph.nodes();
  std::erase_if(nodes, [&](const Node* node) {
    return !activations.contains(node->output()) ||
           !node->is({"Conv",    "Gemm",   "MatMul",  "Add",     "Sub",       "Mul",
                      "Softmax", "Tanh",   "Sigmoid", "Erf",     "Gelu",      "Relu",
                      "Clip",    "Concat", "Expand",  "Flatten", "Gather",    "Pad",
                      "Reshape", "Slice",  "Split",   "Squeeze", "Transpose", "Unsqueeze"});
  });
  return nodes;
}

// Those of its inputs and outputs that need a range.
Values ranged_values(const Node& node) {
  Values values = node.inputs;
  values.insert(values.end(), node.outputs.begin(), node.outputs.end());
  std::erase_if(values, [](Value* x) { return x == nullptr || !x->is_real() || x->is_constant(); });
  return values;
}

// A runtime would dequantise a whole tensor, just to see its shape.
Value* shape_of_codes(Graph& graph, Node& node) {
  const Node* source = node.op == "Shape" ? node.inputs[0]->made_by({kDequantise}) : nullptr;
  return source != nullptr ? graph.repeat(node, {source->inputs[0]}) : nullptr;
}

// Or ONNX Runtime would dequantise the whole table in each pass. Its rows have its scale.
Value* look_up_codes(Graph& graph, Node& node) {
  const Node* lookup = node.op == kQuantise ? node.inputs[0]->made_by({"Gather"}) : nullptr;
  const Node* table = lookup != nullptr ? lookup->inputs[0]->made_by({kDequantise}) : nullptr;
  if (table == nullptr || !table->inputs[0]->is_constant()) return nullptr;
  if (table->inputs.at(1)->reals().values() != node.inputs.at(1)->reals().values() ||
      table->inputs.at(2)->integers().values() != node.inputs.at(2)->integers().values()) {
    return nullptr;
  }
  return graph.add("Gather", {table->inputs[0], lookup->inputs[1]}, nullptr, lookup->attributes);
}

}  // namespace

void watch_ranges(Graph& graph) {
  std::set<const Value*> watched;
  for (const Node* node : nodes_with_integer_forms(graph)) {
    for (Value* value : ranged_values(*node)) {
      if (!watched.insert(value).second) continue;
      graph.insert_after(*value);
      for (const std::string end : {"Min", "Max"}) {
        Value* reduced = graph.add("Reduce" + end, {value}, nullptr, {{"keepdims", 0}});
        graph.expose(reduced, value->name + ":" + end);
      }
    }
  }
}

QdqPlan plan_qdq(Graph& graph, const Preparation& preparation, const Observations& ranges) {
  QdqPlan plan;
  for (const Node* node : nodes_with_integer_forms(graph)) {
    bool has_mask = false;  // It then stays in floating point.
    for (const Value* value : ranged_values(*node)) {
      const auto [low, high] = preparation.limits(*value);
      const Range range{std::clamp(std::ranges::min(ranges.at(value->name + ":Min")), low, high),
                        std::clamp(std::ranges::max(ranges.at(value->name + ":Max")), low, high)};
      plan.ranges[value->name] = range;
      has_mask = has_mask || !(range.low > kMasked);
    }
    if (!has_mask) plan.nodes.push_back(node->name);
  }
  return plan;
}

void skip_needless_dequantising(Graph& graph) { graph.apply({shape_of_codes, look_up_codes}); }

std::vector<Leftover> not_in_8_bits(Graph& graph) {
  std::vector<Leftover> found;
  for (const Node* node : graph.nodes()) {
    if (node->is({kQuantise, kDequantise, "Constant", "Shape"}) ||
        std::ranges::none_of(node->outputs, &Value::is_real)) {
      continue;
    }
    std::vector<const Node*> sources, users;
    for (const Value* x : node->inputs) {
      if (x != nullptr && x->is_real()) sources.push_back(x->made_by({kDequantise}));
    }
    for (const Value* y : node->outputs) {
      if (y->is_real()) users.insert(users.end(), y->uses.begin(), y->uses.end());
    }
    const auto quantises = [](const Node* user) { return user->op == kQuantise; };
    const auto is_wide = [](const Node* coder) {
      const Value* zero_point = coder->optional_input(2);
      return zero_point != nullptr && zero_point->type == kInt16;
    };
    if (sources.empty() || users.empty() || std::ranges::count(sources, nullptr) > 0 ||
        !std::ranges::all_of(users, quantises)) {
      found.push_back({node->op, "float32", node->name});
    } else if (std::ranges::any_of(sources, is_wide) || std::ranges::any_of(users, is_wide)) {
      found.push_back({node->op, "16 bits", node->name});
    }
  }
  return found;
}

}  // namespace dyt::exporting
