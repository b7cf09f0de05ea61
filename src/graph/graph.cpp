#include "graph/graph.hpp"

#include <cstddef>
#include <cstdint>
#include <functional>
#include <numeric>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace dyt::graph {
namespace {

void require(bool holds, const char* fault) {
  if (!holds) throw std::invalid_argument(std::string("the graph has ") + fault);
}

bool is_below(std::int32_t id, std::size_t count) {
  return id >= 0 && static_cast<std::size_t>(id) < count;
}

std::size_t fewest_inputs(const Node& node) {
  if (node.is_affine) return 2;
  switch (node.op) {
    case Op::gather:
    case Op::dropout:
    case Op::lookup:
    case Op::convolution:
      return 2;
    case Op::copy:
    case Op::norm:
    case Op::softmax:
      return 1;
    default:
      return 0;
  }
}

void validate_node(const Graph& graph, const Node& node, std::size_t place) {
  require(is_below(node.call, graph.calls.size()), "a node in no call");
  require(node.inputs.size() >= fewest_inputs(node), "an operator with too few inputs");
  for (const Edge& edge : node.inputs) {
    require(is_below(edge.source, place), "an edge that comes from no earlier node");
    for (const Region& region : edge.regions) {
      require(is_below(region.parameter, graph.parameters.size()), "a view of no parameter");
      require(region.shape.size() == region.strides.size(), "a view without a stride an axis");
    }
  }
}

}  // namespace

void validate(const Graph& graph) {
  for (const Parameter& each : graph.parameters) {
    require(is_below(each.module, graph.modules.size()), "a parameter of no module");
    require(each.shape.size() == each.strides.size(), "a parameter without a stride an axis");
  }
  for (std::size_t place = 0; place < graph.calls.size(); ++place) {
    const Call& call = graph.calls[place];
    require(is_below(call.module, graph.modules.size()), "a call of no module");
    require(!call.parent || is_below(*call.parent, place), "a call inside no earlier call");
    require(!call.argument || is_below(*call.argument, graph.nodes.size()), "an unknown argument");
    for (const NodeId result : call.results) {
      require(is_below(result, graph.nodes.size()), "an unknown result");
    }
  }
  for (std::size_t place = 0; place < graph.nodes.size(); ++place) {
    validate_node(graph, graph.nodes[place], place);
  }
}

std::int64_t element_count(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies());
}

ModuleId caller_of(const Graph& graph, NodeId node) {
  return graph.calls[graph.nodes[node].call].module;
}

std::string name_of(const Graph& graph, ModuleId module) {
  const std::string& name = graph.modules[module].name;
  return name.empty() ? "the model" : name;
}

std::vector<CallId> calls_around(const Graph& graph, NodeId node) {
  std::vector<CallId> calls;
  for (std::optional call = graph.nodes[node].call; call; call = graph.calls[*call].parent) {
    calls.push_back(*call);
  }
  return calls;
}

}  // namespace dyt::graph
