#include "graph/dataflow.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <optional>
#include <string>

#include "graph/graph.hpp"

namespace dyt::graph {

Dataflow::Dataflow(const Graph& graph)
    : graph_(graph), readers_(graph.nodes.size()), use_counts_(graph.parameters.size()) {
  validate(graph);
  for (const Node& node : graph.nodes) {
    const auto id = static_cast<NodeId>(values_.size());
    const bool hands_on =
        node.op == Op::copy || node.op == Op::dropout || (node.op == Op::gather && !is_lookup(id));
    values_.push_back(hands_on ? input(id) : Value{id});
    const auto is_constant = [&](const Edge& edge) -> bool { return is_constant_[edge.source]; };
    is_constant_.push_back(node.op != Op::input && std::ranges::all_of(node.inputs, is_constant));
    if (node.op == Op::blank) continue;
    for (std::size_t place = 0; place < node.inputs.size(); ++place) {
      if (!hands_on) readers_[input(id, place).node].push_back({id, place});
      for (const Region& region : node.inputs[place].regions) ++use_counts_[region.parameter];
    }
  }
}

Value Dataflow::input(NodeId node, std::size_t place) const {
  const Edge& edge = graph_.nodes[node].inputs[place];
  const Value source = values_[edge.source];
  return {source.node, source.is_swapped != edge.is_swapped};
}

const Region* Dataflow::whole_parameter(NodeId node, std::size_t input) const {
  const auto& regions = graph_.nodes[node].inputs[input].regions;
  if (regions.empty()) return nullptr;
  const std::string& caller = graph_.modules[caller_of(graph_, node)].name;
  const auto inside = std::ranges::find_if(regions, [&](const Region& region) {
    return graph_.parameters[region.parameter].name.starts_with(caller + ".");
  });
  const Region& region = inside == regions.end() ? regions.front() : *inside;
  const Shape& whole = graph_.parameters[region.parameter].shape;
  return element_count(region.shape) == element_count(whole) ? &region : nullptr;
}

bool Dataflow::is_lookup(NodeId node) const {
  const Op op = graph_.nodes[node].op;
  return op == Op::lookup || (op == Op::gather && whole_parameter(node, 0) != nullptr);
}

std::optional<double> Dataflow::number(NodeId node, std::size_t input) const {
  const Edge& edge = graph_.nodes[node].inputs[input];
  const bool is_known = edge.value && !std::isnan(*edge.value);
  // A recorder takes a tensor that it has not seen before for an input, and so each literal too.
  const bool is_fixed = is_constant_[edge.source] || (*this)[origin(edge.source)].inputs.empty();
  return is_known && is_fixed ? edge.value : std::nullopt;
}

std::optional<Scaling> Dataflow::scaling(NodeId node) const {
  const Node& product = graph_.nodes[node];
  if (product.inputs.size() != 2) return std::nullopt;
  if (product.op == Op::divide) {
    const double divisor = number(node, 1).value_or(0);
    if (divisor != 0) return Scaling{0, 1 / divisor, std::nullopt};
  }
  if (product.op != Op::multiply) return std::nullopt;
  for (const std::size_t other : {1, 0}) {
    const double factor = number(node, other).value_or(0);
    if (factor != 0) return Scaling{1 - other, factor, std::nullopt};
    const Region* gains = whole_parameter(node, other);
    if (gains != nullptr && gains->shape.size() == 1 && gains->shape[0] > 1) {
      return Scaling{1 - other, 1, gains->parameter};
    }
  }
  return std::nullopt;
}

std::string Dataflow::describe(NodeId node) const {
  const Node& described = graph_.nodes[node];
  const std::string name = described.op == Op::norm ? "norm" : described.name;
  return "`" + name + "` in " + name_of(graph_, caller_of(graph_, node));
}

}  // namespace dyt::graph
