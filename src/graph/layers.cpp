#include "graph/layers.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <limits>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "graph/dataflow.hpp"
#include "graph/graph.hpp"
#include "graph/streams.hpp"

namespace dyt::graph {
namespace {

constexpr double kUnknown = std::numeric_limits<double>::quiet_NaN();

// NaN for any operator but these. It is exact only at 0 and for large operands.
double apply_elementwise(Op op, const std::vector<double>& x) {
  if (x.empty()) return kUnknown;
  const double second = x.size() == 2 ? x[1] : kUnknown;
  switch (op) {
    case Op::add:
      return x[0] + second;
    case Op::multiply:
      return x[0] * second;
    case Op::divide:
      return x[0] / second;
    case Op::power:
      return std::pow(x[0], second);
    case Op::rectifier:
      return x[0] >= 0 ? x[0] : kUnknown;
    case Op::sigmoid:
      return 1 / (1 + std::exp(-x[0]));
    case Op::tanh:
      return std::tanh(x[0]);
    case Op::erf:
      return std::erf(x[0]);
    default:
      return kUnknown;
  }
}

// The nodes from `end` back to the nearest that are not elementwise. The first is the oldest.
std::set<NodeId> elementwise_steps(const Dataflow& flow, NodeId end) {
  std::set<NodeId> steps;
  for (std::vector pending{end}; !pending.empty();) {
    const NodeId node = pending.back();
    pending.pop_back();
    const std::vector<double> ones(flow[node].inputs.size(), 1);
    if (!steps.insert(node).second || std::isnan(apply_elementwise(flow[node].op, ones))) continue;
    for (std::size_t place = 0; place < ones.size(); ++place) {
      if (!flow.number(node, place)) pending.push_back(flow.input(node, place).node);
    }
  }
  return steps;
}

// What the last step gives if the first gives x.
double evaluate(const Dataflow& flow, const std::set<NodeId>& steps, double x) {
  std::map<NodeId, double> values{{*steps.begin(), x}};
  for (const NodeId node : steps) {
    std::vector<double> operands;
    for (std::size_t place = 0; place < flow[node].inputs.size(); ++place) {
      const auto found = values.find(flow.input(node, place).node);
      const double computed = found == values.end() ? kUnknown : found->second;
      operands.push_back(flow.number(node, place).value_or(computed));
    }
    values.emplace(node, apply_elementwise(flow[node].op, operands));
  }
  return values.rbegin()->second;
}

// The input of the activation that ends here. A model may write one out, as GPT-2 does, so it is
// known by its values: 0 at 0, and the identity for large inputs.
std::optional<NodeId> before_activation(const Dataflow& flow, NodeId end) {
  const std::set<NodeId> steps = elementwise_steps(flow, end);
  const auto is_inside = [&](Use use) { return steps.contains(use.node); };
  const bool is_private = std::ranges::all_of(steps, [&](NodeId step) {
    return step == end || std::ranges::all_of(flow.readers(step), is_inside);
  });
  const auto is_kept = [&](double x) { return std::abs(evaluate(flow, steps, x) - x) <= 1e-3 * x; };
  const bool fits = steps.size() > 1 && is_private && is_kept(0) && is_kept(16) && is_kept(256);
  return fits ? std::optional(*steps.begin()) : std::nullopt;
}

// A linear layer that can be given more outputs or inputs.
std::optional<Linear> as_widenable(const Dataflow& flow, NodeId node) {
  const auto linear = as_linear(flow, node);
  if (!linear || obstacle_to_refitting(flow, node)) return std::nullopt;
  const ModuleId owner = flow.graph().parameters[linear->weight].module;
  const bool fits =
      flow.graph().modules[owner].can_be_widened && owner == caller_of(flow.graph(), node);
  return fits ? linear : std::nullopt;
}

std::optional<FeedForward> plain_block(const Dataflow& flow, NodeId neurons) {
  const auto first = before_activation(flow, neurons);
  if (!first || flow.readers(neurons).size() != 1) return std::nullopt;
  const auto linear = as_widenable(flow, *first);
  if (!linear || flow[flow.input(*first).node].op != Op::norm) return std::nullopt;
  return FeedForward{*linear, std::nullopt, caller_of(flow.graph(), flow.input(*first).node)};
}

std::optional<FeedForward> gated_block(const Dataflow& flow, NodeId neurons) {
  const bool is_product = flow[neurons].op == Op::multiply && flow[neurons].inputs.size() == 2;
  if (!is_product || flow.readers(neurons).size() != 1) return std::nullopt;
  for (const std::size_t gate : {0, 1}) {
    const NodeId up = flow.input(neurons, 1 - gate).node;
    const NodeId activation = flow.input(neurons, gate).node;
    // Neurons that are added to a gated block count on an activation that is smooth at 0.
    if (flow[activation].name == "relu" || flow[activation].name == "Relu") continue;
    auto block = plain_block(flow, activation);
    const auto linear = as_widenable(flow, up);
    if (!block || !linear || flow.readers(up).size() != 1) continue;
    const NodeId norm = flow.input(up).node;
    if (flow[norm].op == Op::norm && caller_of(flow.graph(), norm) == block->norm &&
        linear->outputs == block->first.outputs) {
      block->up = linear;
      return block;
    }
  }
  return std::nullopt;
}

bool is_shared(const Dataflow& flow, const Edge& edge) {
  return edge.regions.size() > 1 || flow.use_count(edge.regions.front().parameter) > 1;
}

}  // namespace

std::optional<Linear> as_linear(const Dataflow& flow, NodeId node) {
  const Region* weight = flow[node].is_affine ? flow.whole_parameter(node, 1) : nullptr;
  if (weight == nullptr || weight->shape.size() != 2) return std::nullopt;
  const Parameter& stored = flow.graph().parameters[weight->parameter];
  const bool is_transposed = weight->strides != stored.strides || weight->shape != stored.shape;
  if (stored.shape.size() != 2 || stored.shape[is_transposed ? 1 : 0] != weight->shape[0]) {
    return std::nullopt;
  }
  Linear linear{weight->parameter, is_transposed, std::nullopt, weight->shape[1], weight->shape[0]};
  if (flow[node].inputs.size() > 2) {
    const Region* bias = flow.whole_parameter(node, 2);
    if (bias == nullptr || element_count(bias->shape) != linear.outputs) return std::nullopt;
    linear.bias = bias->parameter;
  }
  return linear;
}

std::optional<std::string> obstacle_to_refitting(const Dataflow& flow, NodeId node) {
  const std::vector<Edge>& inputs = flow[node].inputs;
  for (std::size_t place = 1; place < inputs.size(); ++place) {
    if (is_shared(flow, inputs[place])) {
      const std::string part = place == 1 ? "the weight of " : "the bias of ";
      return part + flow.describe(node) + " is used more than once";
    }
  }
  const ModuleId owner = flow.graph().parameters[inputs[1].regions.front().parameter].module;
  if (inputs.size() > 2 || flow.graph().modules[owner].can_get_bias) return std::nullopt;
  return flow.describe(node) + " has no bias, and cannot be given one";
}

std::optional<Table> as_table(const Dataflow& flow, NodeId node) {
  const Region* rows = flow.is_lookup(node) ? flow.whole_parameter(node, 0) : nullptr;
  if (rows == nullptr || rows->shape.size() != 2) return std::nullopt;
  const Parameter& stored = flow.graph().parameters[rows->parameter];
  if (rows->shape != stored.shape || rows->strides != stored.strides) return std::nullopt;
  return Table{rows->parameter, rows->shape[0], 1, is_shared(flow, flow[node].inputs[0])};
}

std::optional<FeedForward> block_before(const Dataflow& flow, NodeId writer) {
  const auto linear = as_widenable(flow, writer);
  if (!linear) return std::nullopt;
  const NodeId neurons = flow.input(writer).node;
  auto block = gated_block(flow, neurons);
  if (!block) block = plain_block(flow, neurons);
  // Otherwise the first layer's output is split, as when it holds both halves of a gate.
  return block && block->first.outputs == linear->inputs ? block : std::nullopt;
}

}  // namespace dyt::graph
