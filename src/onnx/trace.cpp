#include <algorithm>

#include "onnx/simplify.hpp"
#include "onnx/steps.hpp"

namespace dyt::onnx {
namespace {

// All values of a step are in memory at once.
constexpr std::size_t kNodesAStep = 48;
// A folded value is never larger than its inputs, past this size, so the file does not grow.
constexpr std::size_t kTinyBytes = 4 << 10;
constexpr std::size_t kLargestFolded = 256 << 10;

bool may_fold(const Node& node, const Wiring& wiring, const Network& network, const Values& folded,
              const Values& values) {
  if (node.output_size() != 1 || !gives_tensors(node) || wiring.is_output(node.output(0)) ||
      node.op_type().starts_with("Random") || is_one_of(node, {"Bernoulli", "Multinomial"})) {
    return false;
  }
  std::size_t given = 0;
  for (const std::string& name : inputs_of(node)) {
    if (!folded.contains(name) && !network.constants.contains(name)) return false;
    given += element_count(network.shape(name)) * size_of(network.type(name));
  }
  const Tensor& result = values.at(node.output(0));
  return size_of(result.type) > 0 &&
         result.bytes().size() <= std::clamp(given, kTinyBytes, kLargestFolded);
}

// Returns the values that can be constants.
Values run_traced(Network& network, const Values& batch) {
  std::vector<Goal> goals;
  for (std::size_t i = 0; i < network.nodes.size(); ++i) {
    if (i % kNodesAStep == 0) goals.emplace_back();
    for (const std::string& name : network.nodes[i].output()) {
      if (!name.empty() && gives_tensors(network.nodes[i])) goals.back().wanted.push_back(name);
    }
  }
  const Wiring wiring(network);
  Steps steps(network, goals);
  Values values = batch, folded;
  for (std::size_t i = 0; i < network.nodes.size(); ++i) {
    if (i % kNodesAStep == 0) {
      if (i > 0) steps.finish(i / kNodesAStep - 1, values);
      steps.run(i / kNodesAStep, values);
      for (const auto& [name, x] : values) network.traced[name] = {x.type, x.shape};
    }
    const Node& node = network.nodes[i];
    if (may_fold(node, wiring, network, folded, values)) {
      folded[node.output(0)] = values.at(node.output(0));
    }
  }
  return folded;
}

bool hands_input_on(const Network& network, const Node& node) {
  if (node.op_type() == "Cast") return network.type(node.input(0)) == network.type(node.output(0));
  if (node.op_type() == "Dropout") return network.number(input_at(node, 2)).value_or(0) == 0;
  return node.op_type() == "Identity";
}

}  // namespace

void trace(Network& network, const Values& batch) {
  for (const auto& [name, stored] : network.constants) {
    network.traced[name] = {stored->data_type(), {stored->dims().begin(), stored->dims().end()}};
  }
  const Values folded = run_traced(network, batch);
  std::erase_if(network.nodes, [&](const Node& node) { return folded.contains(node.output(0)); });
  for (const auto& [name, values] : folded) network.set_constant(name, values);

  std::map<std::string, std::string> sources;
  for (Node& node : network.nodes) {
    for (std::string& input : *node.mutable_input()) {
      if (const auto found = sources.find(input); found != sources.end()) input = found->second;
    }
    if (hands_input_on(network, node)) sources[node.output(0)] = node.input(0);
  }
  network.tidy();
}

}  // namespace dyt::onnx
