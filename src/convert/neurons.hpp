// Neurons that a feed-forward block gains, so that its writer can put the offset right.
//
// No reader sees the offset, so a block would not know what a token's scale was. Hinges tell it. In
// a gated block a wrong slope feeds on itself, so there probes also measure the slope's error.
#pragma once

#include "convert/work.hpp"

namespace dyt::converter {

class AddedNeurons {
 public:
  // y is the output of the DyT that the block reads. `to_offset` gives from it the one value that
  // the offset left there, and `to_normalised` what the norm gave before its weight and bias.
  AddedNeurons(Work& work, const graph::FeedForward& block, const Matrix& y,
               const Affine& to_offset, const Affine& to_normalised, bool has_probes);

  // A row for each token.
  [[nodiscard]] const Matrix& values() const { return values_; }

  // Appends them to the block's first layers.
  void store(Work& work) const;

 private:
  void add_hinges(Work& work, const Matrix& y, const Affine& to_offset);
  void add_probes(Work& work, const Matrix& y, const Affine& to_normalised);

  graph::FeedForward block_;
  Affine first_, up_;
  Matrix values_;
};

}  // namespace dyt::converter
