#include "export/attention.hpp"

namespace dyt::exporting {
namespace {

bool is_allowed(float score) { return score > kMasked; }

// Whether it takes each value once, in order, as transformers does to build its masks.
bool only_reshapes(const Node& gather) {
  const Value *source = gather.inputs[0], *indices = gather.inputs[1];
  if (!indices->is_constant() || !source->is_static() || !gather.output()->is_static() ||
      gather.attribute("batch_dims") != 0) {
    return false;
  }
  const Shape &shape = source->sizes(), strides = dense_strides(shape);
  std::vector<Index> in_order;
  for (Index place = 0; place < product(shape); ++place) {
    for (std::size_t axis = 0; axis < shape.size(); ++axis)
      in_order.push_back(place / strides[axis] % shape[axis]);
  }
  const Integers places = indices->integers();
  return places.shape().back() == source->rank() && places.values() == in_order;
}

}  // namespace

Masks::Masks(Graph& graph) : graph_(graph) {
  for (const Node* node : graph.nodes()) {
    const auto has_mask = [&](const Value* input) { return is_masked(input); };
    if (node->op == "Softmax" || std::ranges::none_of(node->inputs, has_mask)) continue;
    for (const Value* output : node->outputs) {
      if (output->is_real()) masked_.insert(output);
    }
  }
}

bool Masks::is_masked(const Value* value) const {
  if (value == nullptr || !value->is_real()) return false;
  if (!value->is_constant()) return masked_.contains(value);
  return value->reals().any([](float score) { return score <= kMasked; });
}

Masks::Rewritten Masks::rewrite(const Node& softmax, double floor) {
  graph_.insert_before(softmax);
  Value* visible = softmax.output();
  const auto& [scores, conditions] = parts_of(softmax.inputs[0]);
  if (scores == nullptr || conditions.empty()) return {softmax.inputs[0], {}, {visible}};
  Value* mask = nullptr;
  for (Value* condition : conditions) mask = product_of(mask, factor_of(condition));
  if (mask == nullptr) {
    graph_.replace(visible, graph_.repeat(softmax, {scores}));
    return {scores, {}, {visible}};
  }
  Value* raised = graph_.add("Add", {scores, graph_.number(-floor)}, scores);
  Value* masked = graph_.add("Mul", {raised, mask}, visible);
  Value* shares = graph_.repeat(softmax, {masked});
  graph_.replace(visible, graph_.add("Mul", {shares, mask}));
  return {scores, {raised, masked}, {shares, visible}};
}

Value* Masks::product_of(Value* a, Value* b) {
  if (a == nullptr || b == nullptr) return a == nullptr ? b : a;
  return graph_.add("Mul", {a, b});
}

const Masks::Parts& Masks::parts_of(Value* value) {
  if (!parts_.contains(value)) parts_.emplace(value, find_parts(value));
  return parts_.at(value);
}

Masks::Parts Masks::find_parts(Value* value) {
  if (!is_masked(value)) {
    const bool is_zero =
        value->is_constant() && !value->reals().any([](float each) { return each != 0; });
    return {is_zero ? nullptr : value, {}};
  }
  if (value->is_constant()) {
    const Reals known = value->reals();
    const Reals finite = known.map([](float score) { return is_allowed(score) ? score : 0; });
    const Integers allowed = known.map([](float score) -> Index { return is_allowed(score); });
    return {parts_of(graph_.constant(finite)).finite, {graph_.constant(allowed, kBool)}};
  }
  if (const Node* sum = value->made_by({"Add"})) {
    Parts both = parts_of(sum->inputs[0]);
    const auto& [other, conditions] = parts_of(sum->inputs[1]);
    both.conditions.insert(both.conditions.end(), conditions.begin(), conditions.end());
    if (other != nullptr)
      both.finite = both.finite != nullptr ? graph_.add("Add", {both.finite, other}, value) : other;
    return both;
  }
  if (const Node* choice = value->made_by({"Where"})) {
    for (const int place : {1, 2}) {
      const Value* filler = choice->inputs[3 - place];
      if (!filler->is_constant() || filler->reals().any(is_allowed)) continue;
      Parts parts = parts_of(choice->inputs[place]);
      Value* condition = choice->inputs[0];
      parts.conditions.push_back(place == 1 ? condition : graph_.add("Not", {condition}));
      return parts;
    }
  }
  Value* allowed = graph_.add("Greater", {value, graph_.number(kMasked)});
  return {graph_.add("Where", {allowed, value, graph_.number(0)}, value), {allowed}};
}

Value* Masks::factor_of(Value* condition) {
  if (!factors_.contains(condition)) factors_.emplace(condition, find_factor(condition));
  return factors_.at(condition);
}

Value* Masks::find_factor(Value* condition) {
  if (condition->is_constant()) {
    const Integers known = condition->integers();
    if (!known.any([](Index holds) { return holds == 0; })) return nullptr;
    return graph_.constant(known.map([](Index holds) { return static_cast<float>(holds); }));
  }
  if (const Node* both = condition->made_by({"And"})) {
    Value* first = factor_of(both->inputs[0]);
    return product_of(first, factor_of(both->inputs[1]));
  }
  const Node* move = condition->made_by({"GatherND", "Reshape", "Unsqueeze"});
  if (move != nullptr && (move->op != "GatherND" || only_reshapes(*move))) {
    Values inputs = move->inputs;
    inputs[0] = factor_of(inputs[0]);
    if (inputs[0] == nullptr) return nullptr;
    if (move->op != "GatherND") return graph_.add(move->op, inputs);
    return graph_.add("Reshape", {inputs[0], graph_.sizes(condition->sizes())});
  }
  const Node* cast = condition->made_by({"Cast"});
  if (cast != nullptr && cast->inputs[0]->is_input) condition = cast->inputs[0];
  return graph_.add("Cast", {condition}, nullptr, {{"to", Index{kFloat}}});
}

}  // namespace dyt::exporting
