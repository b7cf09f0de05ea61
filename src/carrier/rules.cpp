#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <vector>

#include "carrier/checks.hpp"
#include "dyt/carrier.h"

using namespace dyt::detail;

namespace {

// The offset is about `flatness` times the signal, so each doubling costs the signal one bit.
double plain_flatness(dyt_dtype dtype) {
  switch (dtype) {
    case DYT_BFLOAT16:
      return 32;
    case DYT_FLOAT16:  // Wider types gain next to nothing from more, and could not be cast then.
    case DYT_FLOAT32:
    case DYT_FLOAT64:
      return 96;
    default:
      reject("dtype %d is unknown", static_cast<int>(dtype));
  }
}

// To the 8 significant bits of bfloat16.
double rounded(double value) {
  int exponent = 0;
  const double fraction = std::frexp(value, &exponent);
  return std::ldexp(std::round(256 * fraction), exponent - 8);
}

}  // namespace

dyt_status dyt_carrier_choose(dyt_dtype dtype, dyt_carrier_form form,
                              dyt_carrier_settings* settings) {
  return guarded([&] {
    check_present("settings", settings);
    dyt_carrier_settings chosen{.flatness = plain_flatness(dtype),
                                .slack = dtype == DYT_BFLOAT16 ? 1.3 : 2,
                                .shift = 1,
                                .ridge = 0.2,
                                .noise = 0.07,
                                .compensator = 0,
                                .copy = 0};
    const bool is_wide = dtype == DYT_FLOAT32 || dtype == DYT_FLOAT64;
    if (form == DYT_CARRIER_WIDE) {
      // The steepest slope is cosh(shift)^2 times the usual one.
      chosen.shift = 2;
      chosen.ridge = 0.04;
      chosen.noise = 0.03;
      if (is_wide) {
        // Attention often leaves a scale that has little to do with the old one. Only a far
        // smaller alpha makes the old offset count for little.
        chosen.flatness = 200;
        chosen.slack = 16;
      }
    } else if (form == DYT_CARRIER_MEASURING) {
      if (!is_wide) {
        reject("the measuring form needs float32 or float64: it reads the tanh's curvature");
      }
      chosen.flatness = 64;
      chosen.shift = 2;
      chosen.ridge = 0.05;
      chosen.noise = 0;
      chosen.compensator = 5e-4;
      chosen.copy = 2e-3;
    } else if (form != DYT_CARRIER_PLAIN) {
      reject("form %d is unknown", static_cast<int>(form));
    }
    *settings = chosen;
  });
}

dyt_status dyt_carrier_scales(int64_t count, const double* eigenvalues, double* scales) {
  return guarded([&] {
    check_array("eigenvalues", eigenvalues, count);
    check_array("scales", scales, count);
    if (count == 0) return;
    const std::span values(eigenvalues, static_cast<std::size_t>(count));
    if (!std::ranges::all_of(values, [](double value) { return std::isfinite(value); })) {
      reject("an eigenvalue is not finite");
    }
    std::vector<double> sorted(values.begin(), values.end());
    std::ranges::sort(sorted);
    check_positive("the largest eigenvalue", sorted.back());
    // With fewer tokens than channels the median is 0.
    const double floor = std::max(sorted[sorted.size() / 2] / 4, sorted.back() * 1e-8);
    std::ranges::transform(values, scales,
                           [=](double value) { return std::pow(std::max(value, floor), -0.25); });
  });
}

// Rounding is divided by the compensator, and the compensator's own curvature is multiplied by it.
// Their sum is least where the two are equal. A direction's variance is a third of its spread^2.
dyt_status dyt_carrier_balance(int64_t count, const double* spreads,
                               dyt_carrier_settings* settings) {
  return guarded([&] {
    check_array("spreads", spreads, count);
    check_present("settings", settings);
    check_positive("flatness", settings->flatness);
    check_positive("shift", settings->shift);
    double fourths = 0;
    for (int64_t i = 0; i < count; ++i) fourths += std::pow(spreads[i], 4);
    check_positive("the sum of the spreads' fourth powers", fourths);
    constexpr double rounding = 2e-7;  // of two tanhs near 1, and of the sum that reads them
    const double t = std::tanh(settings->shift);
    const double curvature = t * (1 - t * t) / std::pow(settings->flatness, 2);
    const double best = std::sqrt(rounding / (std::sqrt(2.0) * curvature * fourths / 3));
    settings->compensator = std::max(settings->compensator, best);
  });
}

dyt_status dyt_carrier_make_layer(const dyt_carrier_settings* settings, double spread, double sigma,
                                  dyt_carrier_layer* layer) {
  return guarded([&] {
    check_present("settings", settings);
    check_present("layer", layer);
    check_positive("flatness", settings->flatness);
    check_positive("shift", settings->shift);
    check_positive("spread", spread);
    check_positive("sigma", sigma);
    const double alpha = rounded(1 / (settings->flatness * spread));
    const double gain = rounded(std::pow(std::cosh(settings->shift), 2) / (alpha * sigma));
    *layer = {alpha, gain, settings->shift};
  });
}

dyt_status dyt_carrier_stretch(const dyt_carrier_settings* settings, double factor,
                               dyt_carrier_layer* layer) {
  return guarded([&] {
    check_present("settings", settings);
    check_layer(layer);
    if (!(settings->slack >= 1)) reject("slack must be 1 or more, but is %g", settings->slack);
    if (!std::isfinite(factor)) reject("factor must be finite, but is %g", factor);
    const double slope = layer->alpha * layer->gain;
    const double most = std::min(settings->slack, 2.0);  // Beyond that the curve's bend shows.
    layer->alpha = rounded(layer->alpha * std::clamp(factor, 1 / settings->slack, most));
    layer->gain = rounded(slope / layer->alpha);
  });
}

dyt_status dyt_carrier_hinges(const dyt_carrier_layer* layer, double* slopes, double* biases) {
  return guarded([&] {
    check_layer(layer);
    check_present("slopes", slopes);
    check_present("biases", biases);
    // Points of the curve beside the shift, closest where most tokens are. The first is below all.
    constexpr std::array<double, DYT_CARRIER_SPARE_NEURONS + 1> knots{-0.7, -0.2, 0.05, 0.3,
                                                                      0.6,  1.1,  1.8};
    constexpr double rise = 3;  // from one knot to the next: about the width of a GELU's bend
    const auto output = [&](std::size_t i) {
      return layer->gain * (std::tanh(layer->shift + knots.at(i)) - std::tanh(layer->shift));
    };
    for (std::size_t i = 0; i + 1 < knots.size(); ++i) {
      slopes[i] = rise / (output(i + 1) - output(i));
      biases[i] = -slopes[i] * output(i);
    }
  });
}
