#include "onnx/subject.hpp"

#include <algorithm>
#include <limits>

#include "onnx/refusal.hpp"
#include "onnx/runtime.hpp"
#include "onnx/simplify.hpp"

namespace dyt::onnx {
namespace {

File load_float32(const fs::path& model) {
  File file = load(model);
  require_float32(file.network);
  return file;
}

}  // namespace

Subject::Subject(const fs::path& model, const Data& data)
    : file(load_float32(model)), examples({&file.network}, data), network(file.network) {
  // Two rows tell the axis of examples from the others, and the runtime vets each node's form.
  const std::vector<Index> all = examples.all();
  const std::vector<Index> two{all.front(), all.back()};
  traced = examples.batches(two, std::numeric_limits<Index>::max())[0]();
  Program::whole(network, {});
  split_fused_operators(network);
  trace(network, traced.inputs);
  norms = find_norms(network);
  if (norms.found.empty()) {
    const Skipped* first = norms.skipped.empty() ? nullptr : norms.skipped.data();
    refuse("{} has no LayerNorm or RMSNorm{}", model.string(),
           first == nullptr ? ""
                            : fmt::format(" that is taken; of {}, {}", first->name, first->reason));
  }
  recording = record(network, norms.found);
}

Index Subject::tokens_of(Index example) const {
  if (examples.are_plain_texts()) return std::ssize(examples.ids_of(example));
  Index most = 1;
  for (const NormSite& each : norms.found) {
    most = std::max(most, element_count(network.shape(each.input)) / width() / traced.rows);
  }
  return most;
}

Index Subject::width() const {
  Index most = 0;
  for (const NormSite& each : norms.found) most = std::max(most, std::ssize(each.norm.weight));
  return most;
}

const NormSite& Subject::site(graph::ModuleId module) const {
  return *std::ranges::find(norms.found, module,
                            [](const NormSite& each) { return each.norm.module; });
}

}  // namespace dyt::onnx
