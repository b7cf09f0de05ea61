// Which rows of a norm's input are tokens of an example, and no padding.
#pragma once

#include <vector>

#include "onnx/subject.hpp"

namespace dyt::onnx {

class TokenLayout {
 public:
  TokenLayout(const Subject& subject, const NormSite& site);

  struct Tokens {
    std::vector<Index> rows;    // example after example
    std::vector<Index> counts;  // for each example
  };
  // `shape` is the norm's input's.
  [[nodiscard]] Tokens of(const Batch& batch, const Shape& shape) const;

 private:
  bool is_sequence_first_ = false;
  bool is_in_decoder_ = false;
};

}  // namespace dyt::onnx
