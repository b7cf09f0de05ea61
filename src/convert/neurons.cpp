#include "convert/neurons.hpp"

#include <algorithm>
#include <array>
#include <cmath>

namespace dyt::converter {
namespace {

// A hinge's knot is a share of the offset's range on its side of 0. The knots crowd together where
// the tanh saturates.
constexpr std::array kKnotsAbove{0.0F, 0.3F, 0.55F, 0.75F, 0.9F};
constexpr std::array kKnotsBelow{0.0F, 0.3F, 0.6F};
constexpr auto kHingeCount = static_cast<Index>(kKnotsAbove.size() + kKnotsBelow.size());
// Those of a logarithm crowd together near 0.
constexpr std::array kKnotsOfALogarithm{0.0F, 0.04F, 0.09F, 0.16F, 0.25F, 0.37F, 0.52F, 0.72F};
constexpr double kTopOfALogarithm = 0.9;  // the quantile of the massive tokens that is its range
constexpr double kRareShare = 0.002;
// The largest input of a hinge. At this scale GELU and SiLU are ReLU, so one rule serves them all.
constexpr float kHingeRange = 512;

// Each costs time in every pass: one for this many of the block's own neurons.
constexpr Index kNeuronsForEachAdded = 32;
constexpr Index kMostAdded = 128;
// A probe's gate is so small that GELU and SiLU halve it. Its `up` makes up for that.
constexpr float kGateScale = 1.0F / 256;
constexpr float kUpScale = 64;
constexpr Index kTokensForDirections = 4096;

Index probe_count(const graph::Linear& first) {
  const Index added = std::min(first.outputs / kNeuronsForEachAdded, kMostAdded) / 8 * 8;
  return std::min(std::max(added - kHingeCount, kHingeCount), first.inputs);
}

// As rows: the tokens' largest principal directions, and then a random sample of the others. Each
// block draws its own, so that their errors do not build up.
Matrix probe_directions(Work& work, const Matrix& normalised, Index count) {
  Algebra& algebra = work.algebra;
  Matrix directions = Matrix::gaussian(count, normalised.columns(), work.random);
  const Matrix largest = directions.row_range(0, count / 4);
  for (int round = 0; round < 4 && largest.rows() > 0; ++round) {
    algebra.multiply(algebra.product(largest, transpose(normalised)), normalised, largest, false);
    algebra.orthonormalise(largest);
  }
  algebra.orthonormalise(directions);
  return directions;
}

void append(Affine& layer, const std::vector<Affine>& groups) {
  for (const Affine& more : groups) {
    const Matrix both(layer.weight.rows() + more.weight.rows(), layer.weight.columns());
    both.row_range(0, layer.weight.rows()).assign(layer.weight);
    both.row_range(layer.weight.rows(), more.weight.rows()).assign(more.weight);
    layer.weight = both;
    layer.bias.insert(layer.bias.end(), more.bias.begin(), more.bias.end());
  }
}

}  // namespace

void AddedNeurons::add_hinges(const Affine& to_value, const Vector& values, float range,
                              std::span<const Hinge> hinges) {
  const Index count = std::ssize(hinges);
  Affine& first = first_.emplace_back(Affine::zeros(count, to_value.weight.columns()));
  up_.emplace_back(Affine::zeros(count, to_value.weight.columns())).bias.assign(count, 1);
  const Matrix& outputs = values_.emplace_back(std::ssize(values), count);
  // Weights that are powers of two stay exact in 16 bits.
  const auto [least, most] = std::ranges::minmax(to_value.weight[0]);
  const float largest = std::max({-least, most, 1e-20F});
  const float steepness = std::exp2(std::floor(std::log2(kHingeRange / range * largest))) / largest;
  ranges_.insert(ranges_.end(), count, steepness * range);
  for (Index j = 0; j < count; ++j) {
    const float slope = steepness * hinges[j].side;
    const float start = slope * to_value.bias[0];
    add_scaled(first.weight[j], to_value.weight[0], slope);
    first.bias[j] = to_bfloat16(start - steepness * hinges[j].knot);
    for (Index i = 0; i < outputs.rows(); ++i) {
      outputs[i][j] = std::max(slope * values[i] - start + first.bias[j], 0.0F);
    }
  }
}

void AddedNeurons::add_offset_hinges(Work& work, const Matrix& y, const Affine& to_offset) {
  const Vector offsets = work.algebra.map(to_offset, y).column(0);
  const float highest = std::max(quantile(offsets, 1 - kRareShare), 1e-20F);
  const float lowest = std::max(-quantile(offsets, kRareShare), 1e-20F);
  std::vector<Hinge> hinges;
  hinges.reserve(kHingeCount);
  for (const float knot : kKnotsAbove) hinges.push_back({1, knot * highest});
  for (const float knot : kKnotsBelow) hinges.push_back({-1, knot * lowest});
  add_hinges(to_offset, offsets, std::max(highest, lowest), hinges);
}

void AddedNeurons::add_logarithms(Work& work, const Matrix& y, const Affine& to_values,
                                  std::span<const Index> tokens) {
  const Matrix all = work.algebra.map(to_values, y);
  for (Index c = 0; c < all.columns(); ++c) {
    const float top = quantile(all.rows_at(tokens).column(c), kTopOfALogarithm);
    if (!(top > 1e-20F)) continue;
    std::vector<Hinge> hinges;
    hinges.reserve(kKnotsOfALogarithm.size());
    for (const float knot : kKnotsOfALogarithm) hinges.push_back({1, knot * top});
    add_hinges({to_values.weight.row_range(c, 1), {to_values.bias[c]}}, all.column(c), top, hinges);
  }
}

void AddedNeurons::add_probes(Work& work, const Matrix& y, const Affine& to_normalised) {
  Algebra& algebra = work.algebra;
  const Index count = probe_count(block_.first);
  Affine& first = first_.emplace_back(Affine::zeros(count, y.columns()));
  Affine& up = up_.emplace_back(Affine::zeros(count, y.columns()));
  const Matrix& outputs = values_.emplace_back(y.rows(), count);
  ranges_.insert(ranges_.end(), count, 1);
  std::vector<Index> some;
  for (Index i = 0; i < y.rows(); i += y.rows() / kTokensForDirections + 1) some.push_back(i);
  const Matrix directions =
      probe_directions(work, algebra.map(to_normalised, y.rows_at(some)), count);
  const Affine probes = algebra.compose({directions, Vector(count)}, to_normalised);
  const Matrix projections = algebra.map(probes, y);
  for (Index p = 0; p < count; ++p) {
    const float unit = 1 / std::sqrt(std::max(mean_square(projections.column(p)), 1.0F));
    add_scaled(first.weight[p], probes.weight[p], unit * kGateScale);
    add_scaled(up.weight[p], probes.weight[p], unit * kUpScale);
    first.bias[p] = probes.bias[p] * unit * kGateScale;
    up.bias[p] = probes.bias[p] * unit * kUpScale;
    for (Index i = 0; i < y.rows(); ++i) {
      const float gate = projections[i][p] * unit * kGateScale;
      outputs[i][p] = gate / (1 + std::exp(-gate)) * projections[i][p] * unit * kUpScale;
    }
  }
}

void AddedNeurons::store(Work& work) const {
  append(work.layer(block_.first), first_);
  if (block_.up) append(work.layer(*block_.up), up_);
}

}  // namespace dyt::converter
