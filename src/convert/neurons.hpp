// Neurons that a feed-forward block gains, so that its writer can put the offset right.
//
// No reader sees the offset, so a block would not know what a token's scale was. Hinges tell it. In
// a gated block a wrong slope feeds on itself, so there probes also measure the slope's error.
#pragma once

#include <span>
#include <vector>

#include "convert/work.hpp"

namespace dyt::converter {

// In each function, y is the output of the DyT that the block reads, and each map starts from it.
class AddedNeurons {
 public:
  explicit AddedNeurons(const graph::FeedForward& block) : block_(block) {}

  // `to_offset` gives the one value that the offset left in y.
  void add_offset_hinges(Work& work, const Matrix& y, const Affine& to_offset);
  // `to_normalised` gives what the norm did, before its weight and bias.
  void add_probes(Work& work, const Matrix& y, const Affine& to_normalised);
  // Hinges whose sum can stand for the logarithm of each of these outputs, up to its size at
  // `tokens`. See massive.hpp.
  void add_logarithms(Work& work, const Matrix& y, const Affine& to_values,
                      std::span<const Index> tokens);

  // In groups, each with a row for each token.
  [[nodiscard]] const std::vector<Matrix>& values() const { return values_; }
  // How large each one's value can get.
  [[nodiscard]] const Vector& ranges() const { return ranges_; }

  // Appends them to the block's first layers.
  void store(Work& work) const;

 private:
  // It gives max(side * value - knot, 0), times a constant.
  struct Hinge {
    float side;
    float knot;
  };

  void add_hinges(const Affine& to_value, const Vector& values, float range,
                  std::span<const Hinge> hinges);

  graph::FeedForward block_;
  std::vector<Affine> first_, up_;
  std::vector<Matrix> values_;
  Vector ranges_;
};

}  // namespace dyt::converter
