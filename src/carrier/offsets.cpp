#include <algorithm>
#include <array>
#include <cmath>

#include "carrier/checks.hpp"
#include "common/arguments.hpp"
#include "common/parallel.hpp"
#include "dyt/carrier.h"

namespace dyt::detail {
namespace {

// The slope is greatest at 0 and flat there, so an offset below this would control nothing.
constexpr double kLowestPoint = 0.2;
// Beyond this float32's tanh is 1.
constexpr double kHighestPoint = 9;
constexpr int kNewtonSteps = 3;
constexpr double kLongestStep = 0.5;
// Terms of the series below. Each is smaller than the last by |tanh(alpha * signal)| at least.
constexpr int kTerms = 6;

// The point u of the curve at which gain * alpha / cosh(u)^2 = 1 / sigma.
double narrow_point(const dyt_carrier_layer& layer, double sigma) {
  const double point = std::acosh(std::sqrt(std::max(layer.gain * layer.alpha * sigma, 1.0)));
  return std::clamp(point, kLowestPoint, kHighestPoint);
}

// With t = tanh(u) and T = tanh(a): tanh(u + a) - t = (1 - t^2) T (1 - tT + (tT)^2 - ...). So the
// sums of probe * T^n give a token's slope at every u, with one pass over its channels.
using Moments = std::array<double, kTerms>;

Moments moments_of(double alpha, const float* signal, const float* probe, std::int64_t channels) {
  Moments moments{};
  for (std::int64_t i = 0; i < channels; ++i) {
    // Lambert's fraction, to 2e-5 within [-2, 2]; libm's tanh would take most of the time.
    const double a = std::clamp(alpha * signal[i], -2.0, 2.0);
    const double s = a * a;
    const double squashed =
        a * (10395 + s * (1260 + s * 21)) / (10395 + s * (4725 + s * (210 + s)));
    double term = probe[i];
    for (double& moment : moments) moment += term *= squashed;
  }
  return moments;
}

double wide_point(const dyt_carrier_layer& layer, double sigma, const Moments& moments) {
  double point = narrow_point(layer, sigma);
  for (int step = 0; step < kNewtonSteps; ++step) {
    const double t = std::tanh(point);
    double series = 0;
    for (int n = kTerms; n-- > 0;) series = moments[n] - t * series;
    const double ratio = layer.gain * sigma * series / std::pow(std::cosh(point), 2);
    if (!(ratio > 0)) break;  // a token of zeros, or one too wide for the series
    const double move = std::clamp(std::log(ratio) / (2 * t), -kLongestStep, kLongestStep);
    point = std::clamp(point + move, kLowestPoint, kHighestPoint);
  }
  return point;
}

}  // namespace
}  // namespace dyt::detail

using namespace dyt::detail;

dyt_status dyt_carrier_offsets(const dyt_carrier_layer* layer, int64_t count, const double* sigmas,
                               double* offsets) {
  return guarded([&] {
    check_layer(layer);
    check_array("sigmas", sigmas, count);
    check_array("offsets", offsets, count);
    for (std::int64_t i = 0; i < count; ++i) {
      offsets[i] = (narrow_point(*layer, sigmas[i]) - layer->shift) / layer->alpha;
    }
  });
}

dyt_status dyt_carrier_token_offsets(const dyt_carrier_layer* layer, int64_t tokens,
                                     int64_t channels, const float* signal, const float* probe,
                                     const double* sigmas, double* offsets,
                                     const dyt_executor* executor) {
  return guarded([&] {
    check_layer(layer);
    check_shape({tokens, channels, 1});
    check_array("signal", signal, tokens * channels);
    check_array("probe", probe, tokens * channels);
    check_array("sigmas", sigmas, tokens);
    check_array("offsets", offsets, tokens);
    check_executor(executor);
    parallel_for(executor, tokens, [&](std::int64_t token) {
      const std::int64_t start = token * channels;
      const Moments moments = moments_of(layer->alpha, signal + start, probe + start, channels);
      offsets[token] = (wide_point(*layer, sigmas[token], moments) - layer->shift) / layer->alpha;
    });
  });
}
