// Pre-norm streams come first: each norm's input is written out as a sum, and joins the stream
// whose last state is among its terms. The norms that are left may then form post-norm streams.
#include "graph/streams.hpp"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "graph/dataflow.hpp"
#include "graph/graph.hpp"
#include "graph/layers.hpp"

namespace dyt::graph {
namespace {

// Thrown and caught inside this file.
struct Unsuitable {
  std::string reason;
};

struct Term {
  NodeId node = 0;
  bool is_swapped = false;
  double factor = 1;
  std::optional<ParameterId> gains = std::nullopt;

  bool operator==(const Term&) const = default;
};

struct Sum {
  std::vector<Term> terms;
  std::set<NodeId> nodes;  // the terms, and every addition and scaling between them and the total
};

// One state of a pre-norm stream, before any check.
struct State {
  NodeId node = 0;
  Sum sum;
  std::vector<NodeId> norms;
};

using Candidate = std::vector<State>;

class StreamFinder {
 public:
  StreamFinder(const Graph& graph, std::span<const ModuleId> norms) : graph_(graph), flow_(graph) {
    std::map<ModuleId, std::vector<NodeId>> calls;
    for (NodeId node = 0; std::cmp_less(node, graph.nodes.size()); ++node) {
      if (flow_[node].op == Op::norm) calls[caller_of(graph, node)].push_back(node);
    }
    for (const ModuleId module : norms) {
      const bool has_other_axes = graph.modules.at(module).normalises_other_axes;
      if (const std::size_t count = calls[module].size(); count != 1) {
        reasons_[module] = name_of(graph, module) + " runs " + std::to_string(count) +
                           " times in a forward pass, not once";
      } else if (has_other_axes || flow_[calls[module][0]].inputs[0].shape.empty()) {
        reasons_[module] = name_of(graph, module) + " does not normalise the last axis alone";
      } else {
        free_norms_.insert(calls[module][0]);
      }
    }
  }

  Streams find() {
    find_pre_norm_streams();
    find_post_norm_streams();
    for (const NodeId norm : free_norms_) {
      reasons_.emplace(module_of(norm), name(norm) + " is no pre-norm, since no residual " +
                                            "connection passes it on the way to another norm");
    }
    Streams found;
    for (auto& [start, stream] : streams_) found.streams.push_back(std::move(stream));
    for (auto& [module, reason] : reasons_) found.others.push_back({module, std::move(reason)});
    return found;
  }

 private:
  ModuleId module_of(NodeId node) const { return caller_of(graph_, node); }
  std::string name(NodeId norm) const { return name_of(graph_, module_of(norm)); }
  std::int64_t width_of(NodeId norm) const { return flow_[norm].inputs[0].shape.back(); }

  void take(NodeId norm) {
    free_norms_.erase(norm);
    reasons_.erase(module_of(norm));
  }

  void expand(Term term, const std::map<NodeId, std::size_t>& stops, Sum& sum) const {
    const NodeId node = term.node;
    const auto scaling = flow_.scaling(node);
    const bool is_sum = flow_[node].op == Op::add && flow_[node].inputs.size() == 2;
    const bool is_scaled = scaling && !(scaling->gains && term.gains);
    if (!sum.nodes.insert(node).second || stops.contains(node) || !(is_sum || is_scaled)) {
      sum.terms.push_back(term);
      return;
    }
    for (const std::size_t place : {0, 1}) {
      if (scaling && scaling->input != place) continue;
      const Value source = flow_.input(node, place);
      expand({source.node, term.is_swapped != source.is_swapped,
              term.factor * (scaling ? scaling->factor : 1),
              scaling && scaling->gains ? scaling->gains : term.gains},
             stops, sum);
    }
  }

  Sum input_of(NodeId norm, const std::map<NodeId, std::size_t>& stops = {}) const {
    Sum sum;
    expand({flow_.input(norm).node, flow_.input(norm).is_swapped}, stops, sum);
    return sum;
  }

  void find_pre_norm_streams() {
    std::vector<Candidate> candidates;
    std::map<NodeId, std::size_t> candidate_at;
    for (const NodeId norm : free_norms_) {
      const NodeId node = flow_.input(norm).node;
      if (!candidate_at.contains(node)) {
        Sum sum = input_of(norm, candidate_at);
        const auto earlier = std::ranges::find_if(
            sum.terms, [&](const Term& term) { return candidate_at.contains(term.node); });
        const bool is_new = earlier == sum.terms.end();
        const std::size_t place = is_new ? candidates.size() : candidate_at[earlier->node];
        if (is_new) candidates.emplace_back();
        candidates[place].push_back({node, std::move(sum), {}});
        candidate_at[node] = place;
      }
      Candidate& candidate = candidates[candidate_at[node]];
      std::ranges::find(candidate, node, &State::node)->norms.push_back(norm);
    }
    for (const Candidate& candidate : candidates) {
      if (candidate.size() > 1) settle(candidate);
    }
  }

  void settle(const Candidate& candidate) {
    std::vector<NodeId> norms;
    for (const State& state : candidate) {
      norms.insert(norms.end(), state.norms.begin(), state.norms.end());
    }
    try {
      streams_.emplace(norms[0], pre_norm_stream(candidate, norms));
      for (const NodeId norm : norms) take(norm);
    } catch (const Unsuitable& fault) {
      for (const NodeId norm : norms) reasons_.emplace(module_of(norm), fault.reason);
    }
  }

  Stream pre_norm_stream(const Candidate& states, const std::vector<NodeId>& norms) const {
    if (const auto late = std::ranges::is_sorted_until(norms); late != norms.end()) {
      throw Unsuitable{name(*(late - 1)) + " reads an earlier state of the stream"};
    }
    Stream stream = start_at(norms[0]);
    std::set<NodeId> sums{states[0].node};
    for (std::size_t depth = 1; depth < states.size(); ++depth) {
      const State &before = states[depth - 1], &state = states[depth];
      stream.stages.push_back({writers(state.norms[0], state.sum, before.node, before.norms), {}});
      sums.insert(state.sum.nodes.begin(), state.sum.nodes.end());
    }
    require_private(sums, norms);
    for (std::size_t depth = 0; depth < states.size(); ++depth) {
      for (const NodeId norm : states[depth].norms) {
        if (width_of(norm) != stream.width) {
          throw Unsuitable{name(norm) + " reads only a part of the stream, or a reshaped one"};
        }
        stream.stages[depth].norms.push_back(
            {module_of(norm), norm == norms.back() ? std::vector<Reader>() : readers(norm, {})});
      }
    }
    stream.entrance = entrance(norms[0]);
    if (!stream.entrance && flow_[states[0].node].op == Op::input) {
      throw Unsuitable{"no module takes the input of " + name(norms[0]) + " as its first argument"};
    }
    return stream;
  }

  void find_post_norm_streams() {
    std::map<NodeId, NodeId> start_of;  // for each norm that may be followed: its stream's first
    for (const NodeId norm : std::set(free_norms_)) {
      start_of[norm] = norm;
      const Sum sum = input_of(norm);
      const auto shortcut = std::ranges::find_if(
          sum.terms, [&](const Term& term) { return start_of.contains(term.node); });
      if (shortcut == sum.terms.end() || sum.terms.size() < 2) continue;
      const NodeId before = shortcut->node;
      try {
        extend(start_of[before], before, norm, sum);
        start_of[norm] = start_of[before];
      } catch (const Unsuitable& fault) {
        for (const NodeId each : {before, norm}) {
          if (free_norms_.contains(each)) reasons_.emplace(module_of(each), fault.reason);
        }
      }
    }
  }

  // Since only this sum may read `before`, no second norm can follow it.
  void extend(NodeId start, NodeId before, NodeId norm, const Sum& sum) {
    if (width_of(before) != width_of(norm)) {
      throw Unsuitable{name(norm) + " reads only a part of the stream, or a reshaped one"};
    }
    Stage stage{writers(norm, sum, before, {before}), {{module_of(norm), {}}}};
    std::set<NodeId> sums = sum.nodes;
    sums.erase(before);
    require_private(sums, {norm});
    std::vector<Reader> layers = readers(before, sums);
    if (start == before) {
      Stream& stream = streams_[start] = start_at(start);
      stream.is_post_norm = true;
      stream.stages[0].norms.push_back({module_of(start), {}});
    }
    streams_[start].stages.back().norms[0].readers = std::move(layers);
    streams_[start].stages.push_back(std::move(stage));
    take(before);
    take(norm);
  }

  // With an empty first stage.
  Stream start_at(NodeId norm) const {
    Stream stream;
    stream.width = width_of(norm);
    stream.stages.emplace_back();
    for (const Term& term : input_of(norm).terms) {
      auto table = as_table(flow_, term.node);
      if (!table || term.gains || graph_.parameters[table->weight].shape[1] != stream.width) {
        stream.tables.clear();
        break;
      }
      table->factor = term.factor;
      stream.tables.push_back(*table);
    }
    return stream;
  }

  Linear refittable(NodeId node, const std::string& deed) const {
    const auto linear = as_linear(flow_, node);
    if (!linear) throw Unsuitable{flow_.describe(node) + deed + ", and is no linear layer"};
    if (const auto obstacle = obstacle_to_refitting(flow_, node)) throw Unsuitable{*obstacle};
    return *linear;
  }

  // Of the sum that `norm` reads. Their blocks start at one of `norms_before`.
  std::vector<Writer> writers(NodeId norm, const Sum& sum, NodeId shortcut,
                              const std::vector<NodeId>& norms_before) const {
    const auto is_repeated = [&](const Term& term) {
      return std::ranges::count(sum.terms, term.node, &Term::node) > 1;
    };
    if (std::ranges::count(sum.terms, Term{shortcut}) != 1 ||
        std::ranges::any_of(sum.terms, is_repeated)) {
      throw Unsuitable{flow_.describe(flow_.input(norm).node) +
                       " scales, transposes or forks the stream"};
    }
    std::vector<Writer> found;
    for (const Term& term : sum.terms) {
      if (term.node == shortcut) continue;
      const Linear linear = refittable(term.node, " writes to the stream");
      if (linear.outputs != width_of(norm)) {
        throw Unsuitable{flow_.describe(term.node) + " is not as wide as the stream"};
      }
      const auto block = block_before(flow_, term.node);
      const bool is_own = std::ranges::any_of(
          norms_before, [&](NodeId each) { return block && block->norm == module_of(each); });
      found.push_back(
          {linear, term.factor, term.gains, term.is_swapped, is_own ? block : std::nullopt});
    }
    return found;
  }

  // A conversion changes these values, so nothing else may see them.
  void require_private(const std::set<NodeId>& sums, const std::vector<NodeId>& norms) const {
    for (const NodeId node : sums) {
      for (const auto [reader, input] : flow_.readers(node)) {
        if (sums.contains(reader) || (input == 0 && std::ranges::count(norms, reader) > 0))
          continue;
        if (flow_[reader].op == Op::output) {
          throw Unsuitable{"it returns the residual stream, from " + flow_.describe(node)};
        }
        if (flow_[reader].op != Op::norm) {
          throw Unsuitable{flow_.describe(reader) + " reads the residual stream, and is no norm"};
        }
        const auto own = reasons_.find(module_of(reader));
        throw Unsuitable{own != reasons_.end()
                             ? own->second
                             : name(reader) + " reads the residual stream, and is not on it"};
      }
    }
  }

  // All but `sums` must be linear layers.
  std::vector<Reader> readers(NodeId norm, const std::set<NodeId>& sums) const {
    const std::string deed = " reads the output of " + name(norm);
    std::vector<Reader> found;
    const auto visit = [&](const auto& self, NodeId node, double factor) -> void {
      for (const auto [reader, input] : flow_.readers(node)) {
        if (sums.contains(reader) && !flow_[reader].is_affine) continue;
        if (flow_[reader].op == Op::output) {
          throw Unsuitable{"the caller" + deed + ", and is no linear layer"};
        }
        if (const auto scaling = flow_.scaling(reader); scaling && !scaling->gains) {
          self(self, reader, factor * scaling->factor);
          continue;
        }
        found.push_back({refittable(reader, deed), factor});
        if (found.back().linear.inputs != width_of(norm) || flow_[reader].inputs[0].is_rearranged) {
          throw Unsuitable{flow_.describe(reader) + deed + ", but not its channels in order"};
        }
      }
    };
    visit(visit, norm, 1);
    return found;
  }

  std::optional<ModuleId> entrance(NodeId norm) const {
    const NodeId first = flow_.input(norm).node;
    for (const CallId id : calls_around(graph_, norm)) {
      const Call& call = graph_.calls[id];
      const auto is_inside = [&](Use use) {
        return std::ranges::count(calls_around(graph_, use.node), id) > 0;
      };
      if (call.argument && flow_.origin(*call.argument) == first &&
          std::ranges::all_of(flow_.readers(first), is_inside)) {
        return call.module;
      }
    }
    return std::nullopt;
  }

  const Graph& graph_;
  Dataflow flow_;
  std::set<NodeId> free_norms_;  // that could be on a stream, and are on none yet
  std::map<ModuleId, std::string> reasons_;
  std::map<NodeId, Stream> streams_;  // by their first norm
};

}  // namespace

Streams find_streams(const Graph& graph, std::span<const ModuleId> norms) {
  return StreamFinder(graph, norms).find();
}

}  // namespace dyt::graph
