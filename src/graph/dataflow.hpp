// Who reads whose values, where copies, casts and dropout are looked through.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "graph/graph.hpp"

namespace dyt::graph {

// The node that computed a tensor's values.
struct Value {
  NodeId node = 0;
  bool is_swapped = false;  // as an edge's

  bool operator==(const Value&) const = default;
};

// One input of one node.
struct Use {
  NodeId node = 0;
  std::size_t input = 0;
};

// A product with a constant number, or with a parameter that has a value for each channel.
struct Scaling {
  std::size_t input = 0;  // the other operand
  double factor = 1;
  std::optional<ParameterId> gains;
};

class Dataflow {
 public:
  explicit Dataflow(const Graph& graph);

  const Graph& graph() const { return graph_; }
  const Node& operator[](NodeId node) const { return graph_.nodes[node]; }

  NodeId origin(NodeId node) const { return values_[node].node; }
  Value input(NodeId node, std::size_t place = 0) const;
  const std::vector<Use>& readers(NodeId node) const { return readers_[node]; }
  int use_count(ParameterId parameter) const { return use_counts_[parameter]; }

  // The parameter that an input views all of. Of a tied one's owners, it prefers one in the caller.
  const Region* whole_parameter(NodeId node, std::size_t input) const;
  bool is_lookup(NodeId node) const;
  std::optional<double> number(NodeId node, std::size_t input) const;
  std::optional<Scaling> scaling(NodeId node) const;

  // Such as "`relu` in blocks.0".
  std::string describe(NodeId node) const;

 private:
  const Graph& graph_;
  std::vector<Value> values_;
  std::vector<std::vector<Use>> readers_;
  std::vector<bool> is_constant_;
  std::vector<int> use_counts_;
};

}  // namespace dyt::graph
