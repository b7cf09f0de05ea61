#include "onnx/tokens.hpp"

#include <algorithm>

namespace dyt::onnx {

TokenLayout::TokenLayout(const Subject& subject, const NormSite& site) {
  const Shape& shape = subject.network.shape(site.input);
  const Index rows = subject.traced.rows;
  is_sequence_first_ = shape.size() == 3 && shape[0] != rows && shape[1] == rows;
  if (subject.traced.decoder_tokens.length == 0) return;
  for (const Node* node : Wiring(subject.network).needed_for({site.input}, {})) {
    is_in_decoder_ |= std::ranges::count(node->input(), "decoder_input_ids") > 0;
  }
}

TokenLayout::Tokens TokenLayout::of(const Batch& batch, const Shape& shape) const {
  const Index count = element_count(shape) / shape.back();
  // Tokens that do not divide among the examples, such as an expert's, count as the first one's.
  const Index rows = count % batch.rows == 0 ? batch.rows : 1;
  const Index each = count / rows;
  const Mask& mask = is_in_decoder_ ? batch.decoder_tokens : batch.tokens;
  // From one position to the next, among an example's rows. Heads may come before or after.
  Index stride = each == mask.length ? 1 : 0;
  if (shape.size() == 4 && shape[0] == rows) {
    stride = shape[1] == mask.length ? shape[2] : shape[2] == mask.length ? 1 : 0;
  }
  Tokens tokens{{}, std::vector<Index>(std::min(rows, batch.examples))};
  for (Index example = 0; example < std::ssize(tokens.counts); ++example) {
    for (Index i = 0; i < each; ++i) {
      if (stride > 0 && mask.length > 0 && !mask.at(example, i / stride % mask.length)) continue;
      tokens.rows.push_back(is_sequence_first_ ? i * rows + example : example * each + i);
      ++tokens.counts[example];
    }
  }
  return tokens;
}

}  // namespace dyt::onnx
