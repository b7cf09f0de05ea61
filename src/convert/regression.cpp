#include "convert/regression.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

namespace dyt::converter {
namespace {

// Odd, since every other run is disturbed.
constexpr Index kHeldOutOneIn = 5;
constexpr Index kFewestRuns = 5;
constexpr Index kUsualRuns = 64;
constexpr Index kUsualRun = 256;
constexpr Index kChunk = 2048;
// Strengths are shares of the median feature's sum of squares.
constexpr float kFirstStrength = 0.2F;
constexpr float kStrengthStep = 5;
constexpr int kMostSteps = 5;
constexpr double kWorthAnotherStep = 0.998;
// The sums are made in float32, whose rounding must not outweigh the ridge on a huge feature.
constexpr float kRounding = 2e-5F;
// A feature that hardly varies about a large mean is mostly rounding, in bfloat16.
constexpr float kNoiseIn16Bits = 4e-6F;
// Hinges draw a curve by cancelling one another, which a whole penalty for noise would forbid.
constexpr float kNoiseOfAdded = 0.02F;
constexpr int kMostAttempts = 5;
// The strength is chosen on this many random mixtures of the targets.
constexpr Index kSketchWidth = 32;

Vector weighted_mean(const Matrix& rows, const Vector& weights) {
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  Vector mean(rows.columns());
  for (Index i = 0; i < rows.rows(); ++i) {
    add_scaled(mean, rows[i], static_cast<float>(weights[i] / total));
  }
  return mean;
}

// The variance that int8 adds to each feature, with one step for them all. Rounding a value adds a
// twelfth of that step's square, and rounding the weights that read it about three times as much.
float noise_in_8_bits(const Matrix& features) {
  float least = 0;
  float most = 0;
  for (Index i = 0; i < features.rows(); ++i) {
    const auto [low, high] = std::ranges::minmax(features[i]);
    least = std::min(least, low);
    most = std::max(most, high);
  }
  const float step = (most - least) / 255;
  return step * step / 3;
}

}  // namespace

Index run_length(const Stop& stop) {
  const Index example = std::max<Index>(stop.rows / std::max(stop.examples, kFewestRuns), 1);
  return example * std::max<Index>(std::min(stop.rows / kUsualRuns, kUsualRun) / example, 1);
}

Regression::Regression(Work& work, const Stop& stop, Matrix features, Vector weights, Vector ranges)
    : work_(work),
      features_(std::move(features)),
      weights_(std::move(weights)),
      ranges_(std::move(ranges)) {
  const Index length = run_length(stop);
  for (Index i = 0; i < features_.rows(); ++i) {
    (i / length % kHeldOutOneIn == 1 ? held_out_rows_ : fitted_rows_).push_back(i);
  }
}

Affine Regression::fit(const Matrix& targets, Penalty penalty) {
  return work_.remembered(targets.columns(), features_.columns(),
                          [&] { return solve(targets, penalty); });
}

void Regression::raise_weights(const Vector& weights) {
  Vector more = weights;
  add_scaled(more, weights_, -1);
  weights_ = weights;
  if (!centre_.empty()) add_rows(more);
}

void Regression::make_sums() {
  const Index size = features_.columns() + 1;
  centre_ = weighted_mean(features_, weights_);
  if (work_.options.evens_channels) rounding_ = noise_in_8_bits(features_);
  fitted_sums_ = Matrix::zeros(size, size);
  held_out_sums_ = Matrix::zeros(size, size);
  add_rows(weights_);
}

void Regression::add_rows(const Vector& weights) {
  const Index width = features_.columns();
  const Matrix chunk(std::min(kChunk, features_.rows()), width + 1);
  for (const bool is_held_out : {false, true}) {
    std::vector<Index> rows = is_held_out ? held_out_rows_ : fitted_rows_;
    std::erase_if(rows, [&](Index i) { return !(weights[i] > 0); });
    for (Index first = 0; first < std::ssize(rows); first += kChunk) {
      const Index count = std::min(kChunk, std::ssize(rows) - first);
      work_.algebra.for_rows(count, [&](Index i) {
        const ConstRow from = features_[rows[first + i]];
        const Row to = chunk[i];
        const float root = to[width] = std::sqrt(weights[rows[first + i]]);
#pragma omp simd
        for (Index j = 0; j < width; ++j) to[j] = root * (from[j] - centre_[j]);
      });
      work_.algebra.add_gram(chunk.row_range(0, count),
                             is_held_out ? held_out_sums_ : fitted_sums_);
    }
  }
}

// Of each feature, as in the sums, with each target. The targets have their weights already.
Matrix Regression::cross_sums(const Matrix& features, const Matrix& weighted) const {
  const Index width = features.columns();
  Matrix sums = Matrix::zeros(width + 1, weighted.columns());
  work_.algebra.multiply(transpose(features), weighted, sums.row_range(0, width), false);
  for (Index i = 0; i < weighted.rows(); ++i) add_scaled(sums[width], weighted[i], 1);
  for (Index j = 0; j < width; ++j) add_scaled(sums[j], sums[width], -centre_[j]);
  return sums;
}

std::optional<Matrix> Regression::ridge(bool with_held_out, const Matrix& right, float strength,
                                        Penalty penalty) const {
  const Index width = features_.columns();
  const Index own = width - std::ssize(ranges_);
  Vector squares(width);
  for (Index j = 0; j < width; ++j) squares[j] = fitted_sums_[j][j] + held_out_sums_[j][j];
  Vector alive(squares.begin(), squares.begin() + own);
  std::erase_if(alive, [](float square) { return !(square > 0); });
  const float usual = alive.empty() ? 1 : median(alive);

  const float total = fitted_sums_[width][width] + held_out_sums_[width][width];
  float least = kRounding;
  for (int attempt = 0; attempt < kMostAttempts; ++attempt, least *= 10) {
    const Matrix sums = fitted_sums_.copy();
    if (with_held_out) sums.add(held_out_sums_);
    for (Index j = 0; j < width; ++j) {
      const bool is_added = j >= own && squares[j] > 0;
      const float noise = least + penalty.noise * (is_added ? kNoiseOfAdded : 1);
      const float pull = is_added ? penalty.made_up * total * ranges_[j - own] * ranges_[j - own]
                                  : strength * usual;
      const float rounding = rounding_ + kNoiseIn16Bits * centre_[j] * centre_[j];
      sums[j][j] += noise * squares[j] + total * rounding + pull;
    }
    Matrix solution = right.copy();
    if (work_.algebra.solve(sums, solution) && is_finite(solution)) return solution;
  }
  return std::nullopt;
}

Affine Regression::as_map(const Matrix& solution) const {
  const Index width = features_.columns();
  Affine map{solution.row_range(0, width).transposed(), Vector(solution.columns())};
  add_scaled(map.bias, solution[width], 1);
  add_scaled(map.bias, matrix_times(map.weight, centre_), -1);
  return map;
}

// `right` has the cross sums of all rows, and `targets` only the held-out rows.
float Regression::choose_strength(const Matrix& right, const Matrix& targets,
                                  Penalty penalty) const {
  Algebra& algebra = work_.algebra;
  const Matrix features = features_.rows_at(held_out_rows_);
  const Matrix weighted = targets.copy();
  for (Index i = 0; i < targets.rows(); ++i) scale(weighted[i], weights_[held_out_rows_[i]]);
  const Matrix of_fitted = right.copy();
  of_fitted.add(cross_sums(features, weighted), -1);

  const auto error_at = [&](float strength) {
    const std::optional<Matrix> solution = ridge(false, of_fitted, strength, penalty);
    if (!solution) return std::numeric_limits<double>::infinity();
    const Matrix errors = algebra.map(as_map(*solution), features);
    errors.add(targets, -1);
    double total = 0;
    for (Index i = 0; i < errors.rows(); ++i) {
      total += weights_[held_out_rows_[i]] * dot(errors[i], errors[i]);
    }
    return total;
  };

  float best = kFirstStrength;
  double least = error_at(best);
  for (const float step : {kStrengthStep, 1 / kStrengthStep}) {
    for (int count = 0; count < kMostSteps; ++count) {
      const double error = error_at(best * step);
      if (!(error < least)) break;
      const bool levels_off = error > kWorthAnotherStep * least;
      best *= step;
      least = error;
      if (levels_off) break;
    }
    if (best != kFirstStrength) break;
  }
  return best;
}

Affine Regression::solve(const Matrix& targets, Penalty penalty) {
  Algebra& algebra = work_.algebra;
  if (centre_.empty()) make_sums();
  const Vector mean = weighted_mean(targets, weights_);
  Matrix right = Matrix::zeros(features_.columns() + 1, targets.columns());
  for (Index first = 0; first < targets.rows(); first += 4 * kChunk) {
    const Index count = std::min(4 * kChunk, targets.rows() - first);
    const Matrix weighted = targets.row_range(first, count).copy();
    algebra.for_rows(count, [&](Index i) {
      add_scaled(weighted[i], mean, -1);
      scale(weighted[i], weights_[first + i]);
    });
    right.add(cross_sums(features_.row_range(first, count), weighted));
  }

  float strength = kFirstStrength;
  if (!held_out_rows_.empty()) {
    const Matrix held_out = targets.rows_at(held_out_rows_);
    for (Index i = 0; i < held_out.rows(); ++i) add_scaled(held_out[i], mean, -1);
    if (targets.columns() > kSketchWidth) {
      std::mt19937 random(0);  // of its own, so that a resumed run draws the same elsewhere
      const Matrix mix = Matrix::gaussian(targets.columns(), kSketchWidth, random);
      strength =
          choose_strength(algebra.product(right, mix), algebra.product(held_out, mix), penalty);
    } else {
      strength = choose_strength(right, held_out, penalty);
    }
  }
  const std::optional<Matrix> solution = ridge(true, right, strength, penalty);
  if (!solution) throw Unsuitable("its activations are NaN, infinite or huge on these batches");
  Affine map = as_map(*solution);
  add_scaled(map.bias, mean, 1);
  return map;
}

}  // namespace dyt::converter
