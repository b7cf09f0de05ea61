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
  // The ridge does not pull on the last `free` features. Rows count by their `weights`.
  Regression(Work& work, const Stop& stop, Matrix features, Index free, Vector weights);

  // `noise` is the variance that rounding will add to each feature, as a share of its own.
  Affine fit(const Matrix& targets, float noise = 0);

  // For later fits. No weight may fall. It costs as much as the rows that change.
  void raise_weights(const Vector& weights);

 private:
  Affine solve(const Matrix& targets, float noise);
  void make_sums();
  void add_rows(const Vector& weights);
  [[nodiscard]] Matrix cross_sums(const Matrix& features, const Matrix& weighted) const;
  [[nodiscard]] std::optional<Matrix> ridge(bool with_held_out, const Matrix& right, float strength,
                                            float noise) const;
  [[nodiscard]] float choose_strength(const Matrix& right, const Matrix& targets,
                                      float noise) const;
  [[nodiscard]] Affine as_map(const Matrix& solution) const;

  Work& work_;
  Matrix features_;
  Index free_;
  Vector weights_;
  std::vector<Index> fitted_rows_, held_out_rows_;
  // Sums of products of the features, less `centre_`, and of a last feature that is always 1.
  Vector centre_;
  Matrix fitted_sums_, held_out_sums_;
};

// The tokens of one example are alike, so they are held out, or disturbed, in runs of this many.
Index run_length(const Stop& stop);

}  // namespace dyt::converter
