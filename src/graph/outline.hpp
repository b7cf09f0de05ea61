// The outline of a graph: only the steps that say what a part of a model does.
//
// Constants, indices, casts, dropout and arithmetic with constants make no step, so a residual
// connection is an edge from the block's input straight to an addition.
#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <optional>
#include <set>
#include <vector>

#include "graph/graph.hpp"

namespace dyt::graph {

using StepId = std::int32_t;
using Steps = std::set<StepId>;

enum class Kind : std::uint8_t {
  input,
  embedding,
  norm,
  linear,
  convolution,
  product,  // of two activations
  softmax,  // that is no attention, such as a router's
  attention,
  mixing,
  routing,
  activation,
  add,
  merge,  // anything else with several inputs
};

class Kinds {
 public:
  constexpr Kinds(Kind kind) : bits_(1U << static_cast<unsigned>(kind)) {}
  constexpr Kinds(std::initializer_list<Kinds> all) {
    for (const Kinds each : all) bits_ |= each.bits_;
  }
  constexpr bool contains(Kind kind) const { return (bits_ & Kinds(kind).bits_) != 0; }

 private:
  unsigned bits_ = 0;
};

inline constexpr Kinds kSums{Kind::add, Kind::merge};
inline constexpr Kinds kLinear{Kind::linear, Kind::convolution};
inline constexpr Kinds kAttends{Kind::attention, Kind::product};

struct Step {
  Kind kind = Kind::merge;
  NodeId node = 0;
  std::vector<StepId> inputs;
  std::vector<StepId> readers;
};

class Outline {
 public:
  using Test = std::function<bool(StepId)>;

  explicit Outline(const Graph& graph);

  const Graph& graph() const { return graph_; }
  StepId size() const { return static_cast<StepId>(steps_.size()); }
  const Step& operator[](StepId step) const { return steps_[step]; }
  const Node& node(StepId step) const { return graph_.nodes[steps_[step].node]; }

  // The step whose output the node's is, apart from constants. A constant has none.
  std::optional<StepId> step_of(NodeId node) const { return step_of_[node]; }
  // The steps that its real inputs come from, with repeats.
  std::vector<StepId> sources_of(const Node& node) const;

  bool is(StepId step, Kinds kinds) const { return kinds.contains(steps_[step].kind); }
  bool has(const auto& steps, Kinds kinds) const {
    for (const StepId step : steps) {
      if (is(step, kinds)) return true;
    }
    return false;
  }

  // The steps reached from `start`, going on only from those that `through` accepts.
  Steps after(StepId start, const Test& through) const;
  Steps before(StepId start, const Test& through) const;

 private:
  StepId add(Kind kind, NodeId node, const std::vector<StepId>& inputs);
  StepId as_signal(NodeId node);
  std::optional<StepId> follow(NodeId id);
  bool is_attention(StepId softmax) const;
  Steps walk(StepId start, std::vector<StepId> Step::*next, const Test& through) const;

  const Graph& graph_;
  std::vector<Step> steps_;
  std::vector<std::optional<StepId>> step_of_;
};

Steps common(const Steps& first, const Steps& second);

}  // namespace dyt::graph
