// Weighted ridge regression, with the ridge's strength chosen on held-out tokens.
//
// The targets are what a layer still misses, so the ridge pulls toward the layer's old weights.
// That matters: with few tokens a feature, each fit's own noise would add up over the depth.
#pragma once

#include <optional>

#include "convert/work.hpp"

namespace dyt::converter {

class Regression {
 public:
  struct Penalty {
    float noise = 0;  // the variance that rounding will add to each feature, as a share of its own
    // As if this share of more tokens had an added neuron at its range, and a target of 0.
    float made_up = 0;
  };

  // Rows count by their `weights`. The last features are added neurons, each with one of `ranges`.
  // Those have a scale of their own, so only a Penalty pulls on them.
  Regression(Work& work, const Stop& stop, Matrix features, Vector weights, Vector ranges = {});

  Affine fit(const Matrix& targets, Penalty penalty = {0, 0});

  // For later fits. No weight may fall. It costs as much as the rows that change.
  void raise_weights(const Vector& weights);

 private:
  Affine solve(const Matrix& targets, Penalty penalty);
  void make_sums();
  void add_rows(const Vector& weights);
  [[nodiscard]] Matrix cross_sums(const Matrix& features, const Matrix& weighted) const;
  [[nodiscard]] std::optional<Matrix> ridge(bool with_held_out, const Matrix& right, float strength,
                                            Penalty penalty) const;
  [[nodiscard]] float choose_strength(const Matrix& right, const Matrix& targets,
                                      Penalty penalty) const;
  [[nodiscard]] Affine as_map(const Matrix& solution) const;

  Work& work_;
  Matrix features_;
  Vector weights_;
  Vector ranges_;
  std::vector<Index> fitted_rows_, held_out_rows_;
  // Sums of products of the features, less `centre_`, and of a last feature that is always 1.
  float rounding_ = 0;  // the variance that int8 adds to each feature, if the model is for that
  Vector centre_;
  Matrix fitted_sums_, held_out_sums_;
};

// The tokens of one example are alike, so they are held out, or disturbed, in runs of this many.
Index run_length(const Stop& stop);

}  // namespace dyt::converter
