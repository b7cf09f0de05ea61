#include "convert/neurons.hpp"

#include <algorithm>
#include <array>
#include <cmath>

namespace dyt::converter {
namespace {

// A hinge turns on beyond its knot, which is a share of the offset's range on that side of 0. The
// knots crowd together where the tanh saturates.
struct Hinge {
  float side;
  float knot;
};
constexpr std::array<Hinge, 8> kHinges{
    {{1, 0}, {1, 0.3F}, {1, 0.55F}, {1, 0.75F}, {1, 0.9F}, {-1, 0}, {-1, 0.3F}, {-1, 0.6F}}};
constexpr auto kHingeCount = static_cast<Index>(kHinges.size());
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

void append(Affine& layer, const Affine& more) {
  const Matrix both(layer.weight.rows() + more.weight.rows(), layer.weight.columns());
  both.row_range(0, layer.weight.rows()).assign(layer.weight);
  both.row_range(layer.weight.rows(), more.weight.rows()).assign(more.weight);
  layer.weight = both;
  layer.bias.insert(layer.bias.end(), more.bias.begin(), more.bias.end());
}

}  // namespace

AddedNeurons::AddedNeurons(Work& work, const graph::FeedForward& block, const Matrix& y,
                           const Affine& to_offset, const Affine& to_normalised, bool has_probes)
    : block_(block) {
  const Index count = kHingeCount + (has_probes ? probe_count(block.first) : 0);
  first_ = Affine::zeros(count, y.columns());
  up_ = Affine::zeros(count, y.columns());
  values_ = Matrix(y.rows(), count);
  add_hinges(work, y, to_offset);
  if (has_probes) add_probes(work, y, to_normalised);
}

void AddedNeurons::add_hinges(Work& work, const Matrix& y, const Affine& to_offset) {
  const Vector offsets = work.algebra.map(to_offset, y).column(0);
  const float highest = std::max(quantile(offsets, 1 - kRareShare), 1e-20F);
  const float lowest = std::max(-quantile(offsets, kRareShare), 1e-20F);
  // Weights that are powers of two stay exact in 16 bits.
  const float largest = std::ranges::max(to_offset.weight[0]);
  const float steepness =
      std::exp2(std::floor(std::log2(kHingeRange / std::max(highest, lowest) * largest))) / largest;
  for (Index j = 0; j < kHingeCount; ++j) {
    const auto [side, knot] = kHinges.at(j);
    const float start = steepness * side * to_offset.bias[0];
    add_scaled(first_.weight[j], to_offset.weight[0], steepness * side);
    first_.bias[j] = to_bfloat16(start - steepness * knot * (side > 0 ? highest : lowest));
    up_.bias[j] = 1;
    for (Index i = 0; i < y.rows(); ++i) {
      values_[i][j] = std::max(steepness * side * offsets[i] - start + first_.bias[j], 0.0F);
    }
  }
}

void AddedNeurons::add_probes(Work& work, const Matrix& y, const Affine& to_normalised) {
  Algebra& algebra = work.algebra;
  const Index count = values_.columns() - kHingeCount;
  std::vector<Index> some;
  for (Index i = 0; i < y.rows(); i += y.rows() / kTokensForDirections + 1) some.push_back(i);
  const Matrix directions =
      probe_directions(work, algebra.map(to_normalised, y.rows_at(some)), count);
  const Affine probes = algebra.compose({directions, Vector(count)}, to_normalised);
  const Matrix projections = algebra.map(probes, y);
  for (Index p = 0; p < count; ++p) {
    const Index j = kHingeCount + p;
    const float unit = 1 / std::sqrt(std::max(mean_square(projections.column(p)), 1.0F));
    add_scaled(first_.weight[j], probes.weight[p], unit * kGateScale);
    add_scaled(up_.weight[j], probes.weight[p], unit * kUpScale);
    first_.bias[j] = probes.bias[p] * unit * kGateScale;
    up_.bias[j] = probes.bias[p] * unit * kUpScale;
    for (Index i = 0; i < y.rows(); ++i) {
      const float gate = projections[i][p] * unit * kGateScale;
      values_[i][j] = gate / (1 + std::exp(-gate)) * projections[i][p] * unit * kUpScale;
    }
  }
}

void AddedNeurons::store(Work& work) const {
  append(work.layer(block_.first), first_);
  if (block_.up) append(work.layer(*block_.up), up_);
}

}  // namespace dyt::converter
