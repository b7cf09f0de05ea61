#include "export/fusion.hpp"

namespace dyt::exporting {
namespace {

using Sources = std::map<const Value*, std::set<const Value*>>;

// The graph's inputs that each value depends on, other than padding masks.
Sources sources_in(Graph& graph, const std::set<std::string>& masks) {
  Sources sources;
  for (const Value* input : graph.inputs()) {
    if (!masks.contains(input->name)) sources[input] = {input};
  }
  for (const Node* node : graph.nodes()) {
    if (node->op == "Shape") continue;  // A size that the trace took for equal may be any input's.
    for (const Value* x : node->inputs) {
      for (const Value* y : node->outputs) sources[y].insert(sources[x].begin(), sources[x].end());
    }
  }
  return sources;
}

bool have_one_shape(const Value* a, const Value* b) {
  return a->shape && std::ranges::count(a->sizes(), kUnknownSize) == 0 && a->shape == b->shape;
}

// The x and the bias of x + bias, if the layer can take that bias and is the only reader.
std::optional<std::pair<Value*, Value*>> biased_operand(const Node& layer, const Value* value) {
  const Node* sum = value->made_by({"Add"});
  if (sum == nullptr || layer.attribute("channels_first") != 0 || value->uses.size() > 1 ||
      value->is_output || value->rank() < 1) {
    return std::nullopt;
  }
  const Shape channels{value->sizes().back()};
  const auto fits = [&](const Value* parameter) {
    const Shape& shape = parameter->sizes();
    return shape == channels || shape.empty() || shape == Shape{0} || shape == Shape{1};
  };
  if (!std::all_of(layer.inputs.begin() + 1, layer.inputs.end(), fits)) return std::nullopt;
  for (const int side : {0, 1}) {
    Value *x = sum->inputs[side], *bias = sum->inputs[1 - side];
    if (bias->is_constant() && bias->shape == channels && have_one_shape(x, value))
      return std::pair(x, bias);
  }
  return std::nullopt;
}

}  // namespace

void absorb_additions(Graph& graph, const std::set<std::string>& masks) {
  Sources sources = sources_in(graph, masks);
  Value* absent = graph.constant(Reals(std::vector<float>()));
  for (const Node* layer : graph.nodes()) {
    const Node* sum = layer->op == "dyt::DyT" ? layer->inputs[0]->made_by({"Add"}) : nullptr;
    if (sum == nullptr) continue;
    Value *x = sum->inputs[0], *residual = sum->inputs[1], *total = sum->output();
    // The trace takes two inputs' axes for one if the example's are equal, yet Add broadcasts.
    if (sources[x] != sources[residual]) continue;
    if (!have_one_shape(x, total) || !have_one_shape(residual, total)) continue;
    // A computed parameter might depend on the sum.
    if (!std::all_of(layer->inputs.begin() + 1, layer->inputs.end(),
                     std::mem_fn(&Value::is_constant)))
      continue;

    if (!biased_operand(*layer, x) && biased_operand(*layer, residual)) std::swap(x, residual);
    const auto [operand, bias] = biased_operand(*layer, x).value_or(std::pair(x, absent));
    Values inputs = layer->inputs;
    inputs[0] = operand;
    inputs.insert(inputs.end(), {residual, bias});
    graph.insert_before(*sum);
    graph.add_writer("dyt::AddDyT", inputs, {layer->output(), total}, layer->attributes);
  }
}

}  // namespace dyt::exporting
