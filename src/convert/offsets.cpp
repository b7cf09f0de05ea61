#include "convert/offsets.hpp"

#include <algorithm>
#include <cmath>

#include "dyt/carrier.h"
#include "dyt/layer.hpp"

namespace dyt::converter {
namespace {

constexpr int kMostNewtonSteps = 5;
constexpr float kLongestStep = 1;
constexpr float kShortStep = 0.03F;  // After one like this, the error is a thousandth.

// The steepest slope is cosh(shift)^2 times the usual one, and has to serve the smallest sigmas. A
// higher shift than they need would cost bits in a runtime that rounds the tanh's output.
constexpr float kLeastShift = 1;
// A smaller token would be lost in the rounding of its own offset, in 16 bits.
constexpr float kSmallestServed = 0.2F;
constexpr double kSmallestShare = 0.002;
constexpr float kHeadroom = 1.5F;

float newton_offset(const Slope& slope, ConstRow signal, float sigma, Row scratch) {
  const float wanted = dot(signal, signal) / sigma / slope.gain;
  const auto point_for = [&](float each) {
    return slope.alpha * offset_for(slope, each) + slope.shift;
  };
  const float lowest = point_for(0);
  float point = point_for(sigma);
  for (int step = 0; step < kMostNewtonSteps; ++step) {
    forward(Layer<float>{.alpha = slope.alpha, .shift = point}, {1, std::ssize(signal)}, signal,
            scratch);
    const float centre = std::tanh(point);
    shift(scratch, -centre);
    const float got = dot(scratch, signal);
    if (!(got > 0 && wanted > 0)) break;  // a token of zeros
    // With e = tanh(point + a) - tanh(point), de / dpoint is -2 * tanh(point) * e - e^2.
    for (float& value : scratch) value *= value;
    const float rate = std::min(-2 * centre - dot(scratch, signal) / got, -0.4F);
    const float move = std::clamp(std::log(wanted / got) / rate, -kLongestStep, kLongestStep);
    point = std::max(point + move, lowest);
    if (std::abs(move) < kShortStep) break;
  }
  return (point - slope.shift) / slope.alpha;
}

}  // namespace

Precision precision_for(std::optional<dyt_dtype> dtype) {
  if (!dtype) return {40, 2.5F};
  if (*dtype == DYT_BFLOAT16) return {32, 2};
  return {64, 4};
}

Slope slope_for(float span, const Vector& sigmas) {
  const float usual = median(sigmas);
  Vector served = sigmas;
  std::erase_if(served, [&](float sigma) { return sigma < kSmallestServed * usual; });
  const float smallest = quantile(served, kSmallestShare);
  const float needed = std::acosh(std::sqrt(std::max(kHeadroom * usual / smallest, 1.0F)));
  const float shift = to_bfloat16(std::max(needed, kLeastShift));
  const float alpha = to_bfloat16(1 / span);
  const float gain = to_bfloat16(std::pow(std::cosh(shift), 2) / (alpha * usual));
  if (!std::isnormal(alpha * gain)) throw Unsuitable("its activations are huge, or all zero");
  return {alpha, gain, shift};
}

Slope with_alpha(const Slope& slope, float alpha) {
  alpha = to_bfloat16(alpha);
  return {alpha, to_bfloat16(slope.alpha * slope.gain / alpha), slope.shift};
}

float offset_for(const Slope& slope, float sigma) {
  const dyt_carrier_layer layer{slope.alpha, slope.gain, slope.shift};
  double value = sigma;
  check(dyt_carrier_offsets(&layer, 1, &value, &value));
  return static_cast<float>(value);
}

Vector offsets_for(Algebra& algebra, const Slope& slope, const Matrix& signals,
                   const Vector& sigmas) {
  Vector offsets(sigmas.size());
  algebra.for_rows(signals.rows(), [&](Index i) {
    Vector scratch(signals.columns());
    offsets[i] = newton_offset(slope, signals[i], sigmas[i], scratch);
  });
  return offsets;
}

float offset_to_divide(const Slope& slope, float logarithm) {
  return logarithm / (2 * std::tanh(slope.shift) * slope.alpha);
}

}  // namespace dyt::converter
