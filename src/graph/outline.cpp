#include "graph/outline.hpp"

#include <algorithm>
#include <iterator>
#include <optional>
#include <utility>
#include <vector>

#include "graph/graph.hpp"

namespace dyt::graph {
namespace {

Kind kind_of(Op op) {
  switch (op) {
    case Op::inline_norm:
      return Kind::norm;
    case Op::linear:
      return Kind::linear;
    case Op::product:
      return Kind::product;
    case Op::convolution:
      return Kind::convolution;
    case Op::attention:
      return Kind::attention;
    case Op::softmax:
      return Kind::softmax;
    case Op::mixing:
      return Kind::mixing;
    case Op::routing:
      return Kind::routing;
    case Op::add:
    case Op::weighted_add:
      return Kind::add;
    case Op::rectifier:
    case Op::sigmoid:
    case Op::tanh:
    case Op::erf:
    case Op::activation:
      return Kind::activation;
    default:
      return Kind::merge;
  }
}

}  // namespace

Outline::Outline(const Graph& graph) : graph_(graph), step_of_(graph.nodes.size()) {
  validate(graph);
  for (NodeId node = 0; std::cmp_less(node, graph.nodes.size()); ++node) {
    step_of_[node] = follow(node);
  }
  for (StepId step = 0; step < size(); ++step) {
    if (is(step, Kind::softmax) && is_attention(step)) steps_[step].kind = Kind::attention;
  }
}

std::vector<StepId> Outline::sources_of(const Node& node) const {
  std::vector<StepId> sources;
  for (const Edge& edge : node.inputs) {
    const auto step = step_of_[edge.source];
    if (step && edge.element == Element::real) sources.push_back(*step);
  }
  return sources;
}

StepId Outline::add(Kind kind, NodeId node, const std::vector<StepId>& inputs) {
  for (const StepId source : inputs) steps_[source].readers.push_back(size());
  steps_.push_back({kind, node, inputs, {}});
  return size() - 1;
}

// Turns a constant into an input: learned queries start a residual stream too.
StepId Outline::as_signal(NodeId node) {
  std::optional<StepId>& step = step_of_[node];
  if (!step) step = add(Kind::input, node, {});
  return *step;
}

std::optional<StepId> Outline::follow(NodeId id) {
  const Node& node = graph_.nodes[id];
  const bool has_no_value = node.op == Op::blank || node.op == Op::fill || node.op == Op::output;
  if (has_no_value || !node.is_real) return std::nullopt;
  if (node.op == Op::input) return add(Kind::input, id, {});
  if (node.op == Op::lookup) return add(Kind::embedding, id, {});
  if (node.op == Op::norm) return add(Kind::norm, id, {as_signal(node.inputs[0].source)});
  if (node.is_affine && node.op != Op::convolution && sources_of(node).empty()) {
    as_signal(node.inputs[0].source);
  }
  const std::vector<StepId> sources = sources_of(node);
  if (sources.empty()) return std::nullopt;
  const Kind kind = node.op == Op::product && sources.size() == 1 ? Kind::linear : kind_of(node.op);
  std::vector<StepId> distinct;
  for (const StepId source : sources) {
    if (std::ranges::count(distinct, source) == 0) distinct.push_back(source);
  }
  return kSums.contains(kind) && distinct.size() == 1 ? distinct[0] : add(kind, id, distinct);
}

// Whether it is the softmax of a product of two activations, unlike a router's.
bool Outline::is_attention(StepId softmax) const {
  // Talking heads put a linear layer between the two.
  const bool has_heads = node(softmax).inputs[0].shape.size() >= 4;
  const auto passes = [&](StepId step) {
    return is(step, {kSums, Kind::activation}) || (has_heads && is(step, Kind::linear));
  };
  return has(before(softmax, passes), Kind::product);
}

Steps Outline::walk(StepId start, std::vector<StepId> Step::*next, const Test& through) const {
  Steps found;
  for (std::vector pending{start}; !pending.empty();) {
    const Step& step = steps_[pending.back()];
    pending.pop_back();
    for (const StepId each : step.*next) {
      if (found.insert(each).second && through(each)) pending.push_back(each);
    }
  }
  return found;
}

Steps Outline::after(StepId start, const Test& through) const {
  return walk(start, &Step::readers, through);
}

Steps Outline::before(StepId start, const Test& through) const {
  return walk(start, &Step::inputs, through);
}

Steps common(const Steps& first, const Steps& second) {
  Steps both;
  std::ranges::set_intersection(first, second, std::inserter(both, both.end()));
  return both;
}

}  // namespace dyt::graph
