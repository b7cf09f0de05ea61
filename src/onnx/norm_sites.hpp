// Finds the LayerNorms and RMSNorms of a traced network, in one operator or spelt out in many.
#pragma once

#include <vector>

#include "convert/model.hpp"
#include "dyt/onnx.hpp"
#include "onnx/network.hpp"

namespace dyt::onnx {

struct NormSite {
  std::string name;  // its module's, where its weight tells that; else its node's
  std::string node;
  std::string input;
  std::string output;  // after any constant weight and bias
  converter::Norm norm;
  std::string role = "unknown";

  [[nodiscard]] std::string kind() const { return norm.is_centred ? "layernorm" : "rmsnorm"; }
};

struct NormSites {
  std::vector<NormSite> found;  // in the order in which they run
  std::vector<Skipped> skipped;
};

// Throws if a norm is inside a subgraph.
NormSites find_norms(const Network& network);

}  // namespace dyt::onnx
