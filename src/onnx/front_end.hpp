// Hands an ONNX file to the core's converter. See Model in convert/model.hpp.
#pragma once

#include <vector>

#include "convert/convert.hpp"
#include "onnx/subject.hpp"

namespace dyt::onnx {

// What the converter has written, by parameter.
struct Written {
  std::map<graph::ParameterId, converter::Affine> layers;
  std::map<graph::ParameterId, Vector> gains;
};

struct Converted {
  Network network;
  std::map<graph::ModuleId, converter::Dyt> layers;
  Index fitted_examples = 0;
};

// Fits on as many of `examples` as the method wants, and at most on `most_batches` of them.
// Throws converter::Unsuitable.
Converted fit(const Subject& subject, const std::vector<Index>& examples,
              const converter::Options& options, converter::Algebra& algebra, Index most_batches);

// The most tokens that a language model takes, if a table of positions tells. Otherwise 0.
Index position_limit(const Subject& subject);

}  // namespace dyt::onnx
