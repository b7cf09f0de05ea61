#include "graph/roles.hpp"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "dyt/recipe.hpp"
#include "graph/embeddings.hpp"
#include "graph/graph.hpp"
#include "graph/outline.hpp"
#include "graph/residuals.hpp"

namespace dyt::graph {
namespace {

// A depthwise convolution along one axis.
bool is_sequence_filter(const Node& node) {
  if (node.op != Op::convolution) return false;
  const Shape& weight = node.inputs[1].shape;
  return weight.size() == 3 && weight[1] == 1 && weight[2] > 1;
}

class RoleFinder {
 public:
  RoleFinder(const Outline& outline, const Residuals& blocks) : outline_(outline), blocks_(blocks) {
    for (StepId step = 0; step < outline.size(); ++step) {
      const auto follows = [&](StepId x) { return follow_blocks_.contains(x) || is_total(x); };
      if (std::ranges::any_of(outline[step].inputs, follows)) follow_blocks_.insert(step);
    }
    for (StepId step = outline.size() - 1; step >= 0; --step) {
      const auto precedes = [&](StepId x) { return precede_blocks_.contains(x); };
      if (is_total(step) || std::ranges::any_of(outline[step].readers, precedes)) {
        precede_blocks_.insert(step);
      }
    }
  }

  Role role_of(StepId norm) const {
    const Steps sources = sources_of(norm), readers = readers_of(norm);
    const auto total = blocks_.enclosing.find(norm);
    const Residual* block =
        total == blocks_.enclosing.end() ? nullptr : &blocks_.by_total.at(total->second);
    if (block != nullptr && sources.contains(block->skip)) return branch_role(later(norm, *block));
    if (has(readers, kAttends) && has(sources, kLinear) && !has(readers, kLinear)) {
      return Role::query_key;
    }
    if (is_post_norm(norm)) return Role::post_norm;
    return block != nullptr ? role_inside(norm, *block) : role_outside(norm);
  }

 private:
  bool has(const Steps& steps, Kinds kinds) const { return outline_.has(steps, kinds); }
  bool is_total(StepId step) const { return blocks_.by_total.contains(step); }
  bool is_skip(StepId step) const { return blocks_.skips.contains(step); }
  bool is_plain_sum(StepId step) const { return outline_.is(step, kSums) && !is_total(step); }

  // The nearest steps before it and after it, and the plain sums on the way.
  Steps sources_of(StepId step) const {
    return outline_.before(step, [&](StepId each) { return is_plain_sum(each); });
  }
  Steps readers_of(StepId step) const {
    return outline_.after(step, [&](StepId each) { return is_plain_sum(each); });
  }

  // The parts of the block's branch on both sides of it.
  Steps earlier(StepId step, const Residual& block) const {
    const auto is_inside = [&](StepId each) { return block.branch.contains(each); };
    return common(outline_.before(step, is_inside), block.branch);
  }
  Steps later(StepId step, const Residual& block) const {
    const auto is_inside = [&](StepId each) { return block.branch.contains(each); };
    return common(outline_.after(step, is_inside), block.branch);
  }

  Role branch_role(const Steps& branch) const {
    if (has(branch, Kind::attention)) return Role::attention;
    const bool mixes = has(branch, {Kind::mixing, Kind::product}) && !has(branch, Kind::routing);
    const auto filters = [&](StepId step) { return is_sequence_filter(outline_.node(step)); };
    return mixes || std::ranges::any_of(branch, filters) ? Role::mixer : Role::feed_forward;
  }

  bool is_on_stream(StepId norm) const {
    const auto starts_block = [&](StepId step) { return is_plain_sum(step) && is_skip(step); };
    return is_skip(norm) || std::ranges::any_of(readers_of(norm), starts_block);
  }

  // The skips of the blocks whose totals it reads.
  Steps closed_blocks(StepId norm) const {
    Steps skips;
    for (const StepId step : sources_of(norm)) {
      if (is_total(step)) skips.insert(blocks_.by_total.at(step).skip);
    }
    return skips;
  }

  bool is_post_norm(StepId norm) const {
    const Steps skips = closed_blocks(norm);
    if (!skips.empty() && is_on_stream(norm)) return true;
    // The last of a stack feeds no further block, but its own block began at a post-norm.
    Steps starts = skips;
    for (const StepId skip : skips) {
      if (is_plain_sum(skip)) starts.merge(sources_of(skip));
    }
    return std::ranges::any_of(starts, [&](StepId step) {
      return outline_.is(step, Kind::norm) && !closed_blocks(step).empty();
    });
  }

  Role role_inside(StepId norm, const Residual& block) const {
    const Steps readers = readers_of(norm);
    if (readers.contains(block.total) && !has(readers, kLinear)) return Role::branch_output;
    const Steps before = earlier(norm, block), after = later(norm, block);
    if (!has(before, {Kind::norm, Kind::activation, kAttends})) {
      return branch_role(after);  // as in ConvNeXt, where a convolution comes first
    }
    const bool precedes_attention = has(after, Kind::attention) && !has(before, Kind::attention);
    return precedes_attention ? Role::query_key : Role::inner;
  }

  Role role_outside(StepId norm) const {
    if (blocks_.by_total.empty()) return Role::unknown;
    const Steps sources = sources_of(norm);
    const bool is_first = !follow_blocks_.contains(norm) || has(sources, Kind::embedding);
    if (is_on_stream(norm)) return is_first ? Role::embedding : Role::transition;
    if (!precede_blocks_.contains(norm)) {
      // Sparse attention scores keys just to pick some.
      const Steps rest = outline_.after(norm, [](StepId) { return true; });
      return has(rest, Kind::product) && has(rest, Kind::routing) ? Role::query_key : Role::final;
    }
    if (is_first && has(sources, Kind::convolution) && has(readers_of(norm), Kind::activation)) {
      return Role::stem;
    }
    if (is_projected_onto_stream(norm)) return is_first ? Role::embedding : Role::transition;
    if (attends_to_itself(norm)) return Role::attention;  // of a block with no plain shortcut
    return is_first ? Role::embedding : Role::final;
  }

  // Whether a block starts at a linear layer that reads it, or at a norm right after that.
  bool is_projected_onto_stream(StepId norm) const {
    const auto is_norm_on_stream = [&](StepId x) {
      return outline_.is(x, Kind::norm) && is_skip(x);
    };
    return std::ranges::any_of(outline_[norm].readers, [&](StepId map) {
      return outline_.is(map, kLinear) &&
             (is_skip(map) || std::ranges::any_of(outline_[map].readers, is_norm_on_stream));
    });
  }

  bool attends_to_itself(StepId norm) const {
    const Steps near =
        outline_.after(norm, [&](StepId x) { return is_plain_sum(x) || outline_.is(x, kLinear); });
    const auto is_own = [&](StepId x) { return near.contains(x) || outline_.is(x, Kind::input); };
    return std::ranges::any_of(near, [&](StepId step) {
      return outline_.is(step, kAttends) && std::ranges::all_of(outline_[step].inputs, is_own);
    });
  }

  const Outline& outline_;
  const Residuals& blocks_;
  Steps follow_blocks_;
  Steps precede_blocks_;
};

std::vector<std::int64_t> depths_of(const Outline& outline, const Residuals& blocks) {
  std::vector<std::int64_t> depths(outline.size());
  for (StepId step = 0; step < outline.size(); ++step) {
    if (const auto block = blocks.by_total.find(step); block != blocks.by_total.end()) {
      depths[step] = depths[block->second.skip] + 1;
      continue;
    }
    for (const StepId source : outline[step].inputs) {
      depths[step] = std::max(depths[step], depths[source]);
    }
  }
  return depths;
}

Steps fed_by(const Outline& outline, const std::vector<EmbeddingGroup>& groups) {
  Steps reached;
  for (const EmbeddingGroup& group : groups) {
    for (const Embedding& embedding : group.embeddings) {
      if (const auto step = outline.step_of(embedding.node)) {
        reached.merge(outline.after(*step, [&](StepId each) { return !reached.contains(each); }));
      }
    }
  }
  return reached;
}

}  // namespace

Roles find_roles(const Graph& graph) {
  const Outline outline(graph);
  const Residuals blocks = find_residuals(outline);
  const RoleFinder finder(outline, blocks);
  const std::vector<std::int64_t> depths = depths_of(outline, blocks);
  Roles roles{{}, find_embedding_groups(outline, blocks), {}};
  const Steps fed_by_tokens = fed_by(outline, roles.embedding_groups);
  std::map<ModuleId, std::size_t> place_of;
  for (NodeId node = 0; std::cmp_less(node, graph.nodes.size()); ++node) {
    const Op op = graph.nodes[node].op;
    const auto step = outline.step_of(node);
    if (!step) continue;
    if ((op == Op::inline_norm || op == Op::inverse_root) &&
        !outline.sources_of(graph.nodes[node]).empty()) {
      roles.inline_norms.push_back(node);
    }
    if (op != Op::norm) continue;
    const auto [place, is_new] = place_of.emplace(caller_of(graph, node), roles.norms.size());
    if (is_new) roles.norms.push_back({place->first, finder.role_of(*step), depths[*step], false});
    roles.norms[place->second].reads_tokens |= fed_by_tokens.contains(*step);
  }
  return roles;
}

}  // namespace dyt::graph
