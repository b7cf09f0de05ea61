#include "convert/large_neurons.hpp"

#include <algorithm>
#include <array>
#include <cmath>

namespace dyt::converter {
namespace {

// As multiples of the peak that all but a tenth of the block's neurons stay below.
constexpr float kLarge = 3, kShrunk = 1.5F;
constexpr double kUsualShare = 0.9;

using Activation = float (*)(float);
constexpr std::array<Activation, 3> kActivations{
    [](float x) { return std::max(x, 0.0F); },
    [](float x) { return x * std::erfc(-x * 0.70710678F) / 2; },
    [](float x) { return x / (1 + std::exp(-x)); }};

// The graph says only that it is one of these.
Activation activation_between(const Vector& inputs, const Vector& outputs) {
  return std::ranges::min(kActivations, {}, [&](Activation activation) {
    double error = 0;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      error += std::abs(activation(inputs[i]) - outputs[i]);
    }
    return error;
  });
}

Vector peaks_of(const Matrix& neurons) {
  Vector peaks(neurons.columns());
  for (Index i = 0; i < neurons.rows(); ++i) {
    for (Index j = 0; j < neurons.columns(); ++j) {
      peaks[j] = std::max(peaks[j], std::abs(neurons[i][j]));
    }
  }
  return peaks;
}

}  // namespace

bool shrink_large_neurons(Work& work, const graph::FeedForward& block, const Matrix& input,
                          const Matrix& neurons, const Matrix& weights) {
  const Vector peaks = peaks_of(neurons);
  const float usual = quantile(peaks, kUsualShare);
  Affine& layer = work.layer(block.up.value_or(block.first));
  bool has_changed = false;
  for (Index j = 0; j < neurons.columns() && usual > 0; ++j) {
    if (peaks[j] <= kLarge * usual) continue;
    const float factor = kShrunk * usual / peaks[j];
    Vector values = neurons.column(j);
    if (block.up) {
      scale(values, factor);
    } else {
      Vector given = matrix_times(input, layer.weight[j]);
      shift(given, layer.bias[j]);
      const Activation activation = activation_between(given, values);
      std::ranges::transform(given, values.begin(),
                             [&](float x) { return activation(factor * x); });
    }
    for (Index i = 0; i < neurons.rows(); ++i) neurons[i][j] = values[i];
    for (Index c = 0; c < weights.rows(); ++c) weights[c][j] /= factor;
    scale(layer.weight[j], factor);
    layer.bias[j] *= factor;
    has_changed = true;
  }
  return has_changed;
}

}  // namespace dyt::converter
