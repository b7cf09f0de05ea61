#include <algorithm>

#include "convert/basis.hpp"
#include "convert/convert.hpp"

namespace dyt::converter {
namespace {

using NormsByModule = std::map<ModuleId, const Norm*>;

bool is_kept(const graph::Stage& stage, const NormsByModule& norms) {
  return std::ranges::any_of(
      stage.norms, [&](const graph::StreamNorm& each) { return norms.at(each.module)->is_kept; });
}

// A kept post-norm needs its input free of any offset, so one stream ends before it, and another
// starts after it.
std::vector<graph::Stream> between_kept_norms(const graph::Stream& whole,
                                              const NormsByModule& norms) {
  std::vector<graph::Stream> parts;
  bool starts = true;
  for (const graph::Stage& stage : whole.stages) {
    if (is_kept(stage, norms)) {
      starts = true;
      continue;
    }
    if (starts) parts.push_back({true, whole.width, {}, {}, std::nullopt});
    if (&stage == &whole.stages.front()) parts.back().tables = whole.tables;
    parts.back().stages.push_back(stage);
    if (starts) parts.back().stages.back().writers.clear();
    starts = false;
  }
  // A part of one stage would measure its sigma, as the norm did. It gets a curve.
  std::erase_if(parts, [](const graph::Stream& part) { return part.stages.size() < 2; });
  for (graph::Stream& part : parts) part.stages.back().norms[0].readers.clear();
  return parts;
}

void check_for_carrier(const graph::Graph& graph, graph::Stream& stream,
                       const NormsByModule& norms) {
  const Norm& first = *norms.at(stream.stages[0].norms[0].module);
  if (stream.width < kNarrowestWidth) {
    throw Unsuitable("its stream has fewer than " + std::to_string(kNarrowestWidth) + " channels");
  }
  for (graph::Stage& stage : stream.stages) {
    if (is_kept(stage, norms) && (&stage == stream.stages.data() || stage.norms.size() > 1)) {
      throw Unsuitable(graph::name_of(graph, stage.norms[0].module) +
                       " cannot stay: it is first, or shares its input");
    }
    for (const graph::StreamNorm& each : stage.norms) {
      if (norms.at(each.module)->is_centred != first.is_centred) {
        throw Unsuitable("the norms on the stream of " + graph::name_of(graph, first.module) +
                         " differ in their kind");
      }
    }
    // Added neurons see the offset through the DyT of the stage before.
    for (graph::Writer& writer : stage.writers) {
      const std::vector<graph::StreamNorm>& before = (&stage - 1)->norms;
      const auto reads = [&](const graph::StreamNorm& each) {
        return writer.block && writer.block->norm == each.module && !norms.at(each.module)->is_kept;
      };
      if (std::ranges::none_of(before, reads)) writer.block.reset();
    }
  }
}

}  // namespace

bool is_likely_to_drift(const graph::Stream& stream) {
  const auto is_gated = [](const graph::Writer& each) { return each.block && each.block->up; };
  const auto has_gates = [&](const graph::Stage& stage) {
    return std::ranges::any_of(stage.writers, is_gated);
  };
  return stream.is_post_norm || stream.tables.empty() ||
         std::ranges::any_of(stream.stages, has_gates);
}

std::vector<graph::Stream> plan(const graph::Graph& graph, const std::vector<Norm>& norms,
                                const Options& options) {
  const bool carries = options.method == Method::carrier;
  if (carries && options.squash != Squash::tanh) throw Unsuitable("the carrier needs tanh");
  if (!carries && !options.uses_streams) return {};
  NormsByModule by_module;
  std::vector<ModuleId> modules;
  for (const Norm& norm : norms) {
    by_module[norm.module] = &norm;
    modules.push_back(norm.module);
  }

  graph::Streams found = graph::find_streams(graph, modules);
  std::erase_if(found.streams, [&](const graph::Stream& stream) {
    return std::ranges::all_of(
        stream.stages, [&](const graph::Stage& stage) { return is_kept(stage, by_module); });
  });
  if (!carries) return found.streams;

  std::erase_if(found.others,
                [&](const graph::LoneNorm& lone) { return by_module.at(lone.module)->is_kept; });
  for (const graph::LoneNorm& lone : found.others) {
    if (by_module.at(lone.module)->needs_stream) throw Unsuitable(lone.reason);
  }
  std::vector<graph::Stream> streams;
  for (graph::Stream& stream : found.streams) {
    for (graph::Stream& part :
         stream.is_post_norm ? between_kept_norms(stream, by_module) : std::vector{stream}) {
      check_for_carrier(graph, part, by_module);
      streams.push_back(std::move(part));
    }
  }
  if (streams.empty()) {
    throw Unsuitable(found.others.empty() ? "no norm lies on a residual stream"
                                          : found.others.front().reason);
  }
  return streams;
}

}  // namespace dyt::converter
