#include "graph/embeddings.hpp"

#include <algorithm>
#include <cstddef>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "graph/graph.hpp"
#include "graph/outline.hpp"
#include "graph/residuals.hpp"

namespace dyt::graph {
namespace {

using EmbeddingAt = std::map<StepId, Embedding>;

// For each node, whether its indices come from the model's inputs through indices alone.
std::vector<bool> given_indices(const Graph& graph) {
  std::vector<bool> is_given;
  for (const Node& node : graph.nodes) {
    const auto brings_them = [&](const Edge& edge) {
      return edge.element == Element::index && is_given[edge.source];
    };
    is_given.push_back(node.op == Op::input || std::ranges::any_of(node.inputs, brings_them));
  }
  return is_given;
}

// The parameter whose values, or some of them, the edge carries.
std::optional<ParameterId> copied_parameter(const Graph& graph, const Edge& edge) {
  if (!edge.regions.empty()) return edge.regions[0].parameter;
  const Node& source = graph.nodes[edge.source];
  const bool is_copy = source.op == Op::copy || source.op == Op::gather;
  return is_copy ? copied_parameter(graph, source.inputs[0]) : std::nullopt;
}

// `sum` adds a constant to the output of `total`.
void note_positions(const Outline& outline, NodeId sum, StepId total, EmbeddingAt& embeddings) {
  const Graph& graph = outline.graph();
  const auto lookups = outline.is(total, Kind::add) ? outline[total].inputs : std::vector{total};
  if (!std::ranges::all_of(lookups, [&](StepId step) { return embeddings.contains(step); })) return;
  for (const Edge& edge : graph.nodes[sum].inputs) {
    const auto parameter = copied_parameter(graph, edge);
    if (!parameter) continue;
    const Shape& shape = graph.parameters[*parameter].shape;
    if (shape.empty() || element_count(shape) == shape.back()) continue;
    AddedPositions& added = embeddings[lookups[0]].positions.emplace_back();
    added.parameter = *parameter;
    for (const CallId call : calls_around(graph, sum)) {
      added.running.push_back(graph.calls[call].module);
    }
  }
}

// `product` multiplies the output of `step` by a constant.
void note_scale(const Outline& outline, NodeId product, StepId step, EmbeddingAt& embeddings) {
  const std::vector<StepId>& readers = outline[step].readers;
  const bool is_first = readers.empty() || outline[readers[0]].node > product;
  const auto is_gain = [](const Edge& edge) { return edge.value && !(*edge.value <= 1); };
  if (is_first && embeddings.contains(step) &&
      std::ranges::any_of(outline.graph().nodes[product].inputs, is_gain)) {
    embeddings[step].is_rescaled = true;
  }
}

EmbeddingAt find_embeddings(const Outline& outline) {
  const Graph& graph = outline.graph();
  const std::vector<bool> is_given = given_indices(graph);
  EmbeddingAt embeddings;
  for (NodeId id = 0; std::cmp_less(id, graph.nodes.size()); ++id) {
    const Node& node = graph.nodes[id];
    const auto step = outline.step_of(id);
    if (!step) continue;
    if (node.op == Op::lookup) {
      const Edge& indices = node.inputs[1];
      embeddings[*step].node = id;
      embeddings[*step].looks_up_tokens = indices.shape.size() > 1 && is_given[indices.source];
    } else if (outline[*step].node != id && outline.sources_of(node).size() == 1) {
      if (node.op == Op::multiply) note_scale(outline, id, *step, embeddings);
      if (node.op == Op::add || node.op == Op::weighted_add) {
        note_positions(outline, id, *step, embeddings);
      }
    }
  }
  for (const Call& call : graph.calls) {  // The outermost layer comes first, and counts.
    if (!graph.modules[call.module].is_embedding || !call.returns_tensor || call.results.empty())
      continue;
    const auto step = outline.step_of(call.results[0]);
    const auto found = step ? embeddings.find(*step) : embeddings.end();
    if (found != embeddings.end() && !found->second.module) found->second.module = call.module;
  }
  return embeddings;
}

}  // namespace

std::vector<EmbeddingGroup> find_embedding_groups(const Outline& outline,
                                                  const Residuals& residuals) {
  const auto leads_to_stream = [&](StepId step) {
    const bool is_in_block =
        residuals.enclosing.contains(step) || residuals.by_total.contains(step);
    return !is_in_block && outline.is(step, {kSums, Kind::norm, Kind::linear});
  };
  const auto is_on_own_side = [&](StepId step) { return !outline.is(step, kAttends); };
  std::vector<EmbeddingGroup> groups;
  std::map<StepId, std::size_t> group_at;  // by the first skip of its stream
  for (auto& [step, embedding] : find_embeddings(outline)) {
    Steps reached = outline.after(step, leads_to_stream);
    reached.insert(step);
    const Steps starts = common(reached, residuals.skips);
    if (starts.empty()) continue;
    const auto [place, is_new] = group_at.emplace(*starts.begin(), groups.size());
    EmbeddingGroup& group = is_new ? groups.emplace_back() : groups[place->second];
    group.embeddings.push_back(std::move(embedding));
    for (const StepId later : outline.after(step, is_on_own_side)) {
      if (outline.node(later).op != Op::norm) continue;
      const ModuleId norm = caller_of(outline.graph(), outline[later].node);
      if (std::ranges::count(group.norms, norm) == 0) group.norms.push_back(norm);
    }
  }
  std::erase_if(groups, [](const EmbeddingGroup& group) {
    return std::ranges::none_of(group.embeddings, &Embedding::looks_up_tokens);
  });
  return groups;
}

}  // namespace dyt::graph
