#include "onnx/steps.hpp"

#include <algorithm>

namespace dyt::onnx {

bool gives_tensors(const Node& node) {
  return !is_one_of(node, {"SplitToSequence", "SequenceConstruct", "SequenceEmpty",
                           "SequenceInsert", "SequenceErase", "SequenceMap", "Optional"});
}

Steps::Steps(const Network& network, const std::vector<Goal>& goals) : network_(network) {
  const Wiring wiring(network);
  std::set<std::string> known;
  std::vector<std::vector<const Node*>> parts;
  for (std::size_t step = 0; step < goals.size(); ++step) {
    for (const Node* node : parts.emplace_back(wiring.needed_for(goals[step].wanted, known))) {
      for (const std::string& input : inputs_of(*node)) last_uses_[input] = step;
      if (gives_tensors(*node)) known.insert(node->output().begin(), node->output().end());
    }
    Names& constants = wanted_constants_.emplace_back();
    for (const std::string& name : goals[step].wanted) {
      last_uses_[name] = step;
      if (network.constants.contains(name)) constants.push_back(name);
    }
    known.insert(goals[step].given);
  }

  for (std::size_t step = 0; step < goals.size(); ++step) {
    Names outputs;
    for (const Node* node : parts[step]) {
      for (const std::string& name : node->output()) {
        const bool is_wanted = std::ranges::count(goals[step].wanted, name) > 0;
        if (gives_tensors(*node) && (is_wanted || is_needed_after(step, name)))
          outputs.push_back(name);
      }
    }
    programs_.emplace_back(network, std::move(parts[step]), std::move(outputs));
  }
}

void Steps::run(std::size_t step, Values& values) {
  values.merge(programs_[step].run(values));
  for (const std::string& name : wanted_constants_[step]) {
    if (const auto constant = network_.constant(name)) values[name] = *constant;
  }
}

bool Steps::is_needed_after(std::size_t step, const std::string& value) const {
  const auto use = last_uses_.find(value);
  return use != last_uses_.end() && use->second > step;
}

void Steps::finish(std::size_t step, Values& values) const {
  std::erase_if(values, [&](const auto& each) { return !is_needed_after(step, each.first); });
}

}  // namespace dyt::onnx
