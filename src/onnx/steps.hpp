// Cuts a forward pass into steps, between which a batch holds only the values that are still
// needed.
#pragma once

#include <vector>

#include "onnx/runtime.hpp"

namespace dyt::onnx {

struct Goal {
  Names wanted;       // of this step
  std::string given;  // to the later ones from outside, in place of its node's output; may be empty
};

class Steps {
 public:
  // The network must outlive them, unchanged.
  Steps(const Network& network, const std::vector<Goal>& goals);

  // Adds to `values` what is wanted of a step, and what later ones need of it.
  void run(std::size_t step, Values& values);
  [[nodiscard]] bool is_needed_after(std::size_t step, const std::string& value) const;
  // Drops all that no later step needs.
  void finish(std::size_t step, Values& values) const;

 private:
  std::vector<Program> programs_;
  std::vector<Names> wanted_constants_;
  std::map<std::string, std::size_t> last_uses_;
  const Network& network_;
};

// False for a node that makes a sequence, which is made again in each step that reads it.
bool gives_tensors(const Node& node);

}  // namespace dyt::onnx
