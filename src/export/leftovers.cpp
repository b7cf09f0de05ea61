#include "export/leftovers.hpp"

namespace dyt::exporting {
namespace {

std::set<const Node*> after_the_last_layer(Graph& graph) {
  const std::vector<Node*> nodes = graph.nodes();
  std::set<const Node*> found;
  const auto is_found = [&](const Node* node) { return found.contains(node); };
  const auto only_feeds_those = [&](const Value* y) {
    return std::ranges::all_of(y->uses, is_found);
  };
  std::for_each(nodes.rbegin(), nodes.rend(), [&](const Node* node) {
    if (!node->is({"Softmax", "Tanh"}) && std::ranges::all_of(node->outputs, only_feeds_those))
      found.insert(node);
  });
  std::set<const Node*> heads;  // One may have a tanh of its own.
  const auto follows_an_output = [&](const Value* x) {
    return x != nullptr && (x->is_output || heads.contains(x->producer));
  };
  for (const Node* node : nodes) {
    if (std::ranges::any_of(node->inputs, follows_an_output)) heads.insert(node);
  }
  found.merge(heads);
  return found;
}

bool follows_softmax(const Node& node, int steps) {
  const auto does_too = [&](const Value* x) {
    return x != nullptr && x->producer != nullptr && follows_softmax(*x->producer, steps - 1);
  };
  return node.op == "Softmax" || (steps > 0 && std::ranges::any_of(node.inputs, does_too));
}

}  // namespace

std::set<const Value*> activations_in(Graph& graph) {
  std::set<const Value*> found;
  const auto add_reals = [&](const Values& values) {
    for (const Value* value : values) {
      if (value->is_real()) found.insert(value);
    }
  };
  add_reals(graph.inputs());
  for (const Node* node : graph.nodes()) {
    const bool looks_up = node->op == "Gather" && node->inputs[0]->is_constant();
    if (looks_up || std::ranges::any_of(node->inputs, [&](Value* x) { return found.contains(x); }))
      add_reals(node->outputs);
  }
  return found;
}

std::vector<LeftoverGroup> explain(Graph& graph, const std::vector<Leftover>& leftovers) {
  const std::set<const Value*> activations = activations_in(graph);
  const std::set<const Node*> last = after_the_last_layer(graph);
  const auto reason_for = [&](const Node& node) {
    if (node.op.ends_with("Normalization"))
      return "a norm that was kept needs a sum of squares and a square root";
    if (std::ranges::none_of(node.outputs, [&](Value* y) { return activations.contains(y); }))
      return "they work on masks, positions or sizes, which must be exact";
    if (last.contains(&node)) return "they come after the model's last layer, as pooling does";
    if (follows_softmax(node, 2))
      return "attention is spread over so many tokens that 8 bits would round it away";
    return "dyt has no 8-bit form of them";
  };
  std::map<std::string, std::string> reasons;
  for (const Node* node : graph.nodes()) reasons[node->name] = reason_for(*node);

  std::vector<LeftoverGroup> groups;
  for (const Leftover& each : leftovers) {
    const std::string& reason = reasons.at(each.node);
    auto group = std::ranges::find_if(groups, [&](const LeftoverGroup& other) {
      return other.precision == each.precision && other.reason == reason;
    });
    if (group == groups.end()) group = groups.insert(group, {each.precision, reason, {}});
    auto& counts = group->operators;
    auto count = std::ranges::find(counts, each.op, &std::pair<std::string, int>::first);
    if (count == counts.end()) count = counts.emplace(count, each.op, 0);
    ++count->second;
  }
  return groups;
}

}  // namespace dyt::exporting
