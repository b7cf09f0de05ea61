#include "convert/massive.hpp"

#include <algorithm>
#include <cmath>

namespace dyt::converter {
namespace {

constexpr float kMassiveGrowth = 2;  // times the median token's
constexpr Index kFewestMassive = 16;
constexpr Index kMostMassive = 512;

}  // namespace

std::vector<Index> massive_tokens(const Vector& sigmas_before, const Vector& sigmas_after) {
  Vector growths = sigmas_after;
  for (std::size_t i = 0; i < sigmas_before.size(); ++i) growths[i] /= sigmas_before[i];
  const float limit = kMassiveGrowth * median(growths);
  std::vector<Index> all;
  for (Index i = 0; i < std::ssize(growths); ++i) {
    if (growths[i] > limit) all.push_back(i);
  }
  const Index count =
      std::ssize(all) < kFewestMassive ? 0 : std::min(std::ssize(all), kMostMassive);
  std::vector<Index> some(count);
  for (Index i = 0; i < count; ++i) some[i] = all[i * std::ssize(all) / count];
  return some;
}

Affine massive_neuron(Work& work, const graph::FeedForward& block, const graph::Linear& second,
                      const Matrix& inputs, const Matrix& outputs) {
  Algebra& algebra = work.algebra;
  std::vector<const Affine*> layers{&work.layer(block.first)};
  if (block.up) layers.push_back(&work.layer(*block.up));
  std::vector<Matrix> given;
  given.reserve(layers.size());
  for (const Affine* layer : layers) given.push_back(algebra.map(*layer, inputs));

  // A neuron's share is what it adds along each token's own direction.
  const Matrix along = algebra.product(outputs, work.layer(second).weight);
  const Index neurons = along.columns();
  Vector shares(neurons);
  const Matrix means = Matrix::zeros(std::ssize(layers), neurons);
  for (Index i = 0; i < inputs.rows(); ++i) {
    const float unit = 1 / std::max(dot(outputs[i], outputs[i]), 1e-30F);
    for (Index j = 0; j < neurons; ++j) {
      const float value = std::max(given[0][i][j], 0.0F) * (block.up ? given[1][i][j] : 1);
      shares[j] += unit * value * along[i][j];
    }
    for (Index l = 0; l < means.rows(); ++l) add_scaled(means[l], given[l][i], 1);
  }

  Affine mixed = Affine::zeros(means.rows(), inputs.columns());
  const float largest = std::max(std::ranges::max(shares), 1e-30F);
  for (Index l = 0; l < means.rows(); ++l) {
    for (Index j = 0; j < neurons; ++j) {
      const float share = std::max(shares[j] / largest, 0.0F);
      const float weight = std::copysign(share * share, l == 0 ? 1 : means[l][j]);
      add_scaled(mixed.weight[l], layers[l]->weight[j], weight);
      mixed.bias[l] += weight * layers[l]->bias[j];
    }
  }
  return mixed;
}

}  // namespace dyt::converter
