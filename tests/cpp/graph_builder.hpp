// Builds small graphs by hand. Each call of a method is one operator, and returns its node.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "graph/graph.hpp"

namespace dyt::graph::test {

inline constexpr std::int64_t kWidth = 4;

class Builder {
 public:
  Graph graph{{Module{}}, {}, {Call{}}, {}};
  std::vector<ModuleId> norms;

  explicit Builder(std::int64_t width = kWidth) : width_(width) {}

  ModuleId module(const std::string& name) const {
    ModuleId id = 0;
    while (graph.modules.at(id).name != name) ++id;
    return id;
  }

  // Later nodes lie in this module, until `leave`. A name that comes again is a second call.
  void enter(const std::string& name, std::optional<NodeId> argument) {
    bool is_known = false;
    for (const Module& each : graph.modules) is_known |= each.name == name;
    if (!is_known) graph.modules.push_back({name, true, true, false, false});
    graph.calls.push_back({module(name), call_, argument, {}});
    call_ = static_cast<CallId>(graph.calls.size() - 1);
  }

  NodeId leave(NodeId result) {
    graph.calls[call_].results = {result};
    call_ = graph.calls[call_].parent.value_or(0);
    return result;
  }

  NodeId apply(Op op, const std::string& name, const std::vector<NodeId>& sources) {
    std::vector<Edge> inputs;
    inputs.reserve(sources.size());
    for (const NodeId source : sources) inputs.push_back(edge_from(source));
    return append({op, name, call_, std::move(inputs)});
  }

  NodeId input() { return apply(Op::input, "input", {}); }
  NodeId output(NodeId x) { return apply(Op::output, "the model returns its output", {x}); }
  NodeId add(NodeId x, NodeId y) { return apply(Op::add, "add", {x, y}); }
  NodeId multiply(NodeId x, NodeId y) { return apply(Op::multiply, "mul", {x, y}); }
  NodeId relu(NodeId x) { return apply(Op::rectifier, "relu", {x}); }

  NodeId with_number(Op op, const std::string& name, NodeId x, double value) {
    const NodeId node = apply(op, name, {x, apply(Op::constant, "constant", {})});
    graph.nodes[node].inputs[1].value = value;
    return node;
  }
  NodeId scale(NodeId x, double factor) { return with_number(Op::multiply, "mul", x, factor); }

  NodeId norm(const std::string& name, NodeId x) {
    enter(name, x);
    norms.push_back(module(name));
    return leave(apply(Op::norm, "norm", {x}));
  }

  // With no bias.
  NodeId linear(const std::string& name, NodeId x) {
    enter(name, x);
    const Edge weight = matrix_of(name);
    return leave(append({Op::linear, "linear", call_, {edge_from(x), weight}, true, true}));
  }

  // For each linear layer so far. They are numbered after all the weights.
  void add_biases() {
    for (std::size_t i = 0; i < graph.nodes.size(); ++i) {
      if (graph.nodes[i].op != Op::linear) continue;
      const ModuleId owner = graph.calls[graph.nodes[i].call].module;
      const auto id = static_cast<ParameterId>(graph.parameters.size());
      graph.parameters.push_back({graph.modules[owner].name + ".bias", owner, {width_}, {1}});
      Edge bias = graph.nodes[i].inputs[1];
      bias.shape = {width_};
      bias.regions = {{id, 0, {width_}, {1}}};
      graph.nodes[i].inputs.push_back(bias);
    }
  }

  // Of the model's own tokens.
  NodeId lookup(const std::string& name) {
    Edge indices = edge_from(input());
    indices.element = Element::index;
    enter(name, indices.source);
    graph.modules.back().is_embedding = true;
    const Edge table = matrix_of(name);
    return leave(append({Op::lookup, "embedding", call_, {table, indices}}));
  }

  // The layers are NAME.up and NAME.down.
  NodeId feed_forward(const std::string& name, NodeId x) {
    return linear(name + ".down", relu(linear(name + ".up", x)));
  }

  // The layers are NAME.qkv and NAME.out.
  NodeId attention(const std::string& name, NodeId x) {
    return linear(name + ".out", apply(Op::attention, "attention", {linear(name + ".qkv", x)}));
  }

 private:
  [[nodiscard]] Edge edge_from(NodeId source) const {
    Edge edge;
    edge.source = source;
    edge.shape = {2, 3, width_};
    return edge;
  }

  Edge matrix_of(const std::string& name) {
    ParameterId id = 0;
    auto& all = graph.parameters;
    while (std::cmp_less(id, all.size()) && all[id].module != module(name)) ++id;
    if (std::cmp_equal(id, all.size())) {
      all.push_back({name + ".weight", module(name), {width_, width_}, {width_, 1}});
    }
    Edge edge = edge_from(apply(Op::constant, "constant", {}));
    edge.shape = all[id].shape;
    edge.regions = {{id, 0, all[id].shape, all[id].strides}};
    return edge;
  }

  NodeId append(Node node) {
    graph.nodes.push_back(std::move(node));
    return static_cast<NodeId>(graph.nodes.size() - 1);
  }

  std::int64_t width_;
  CallId call_ = 0;
};

}  // namespace dyt::graph::test
