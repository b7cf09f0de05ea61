#include "dyt/carrier.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <vector>

namespace {

namespace carrier = dyt::carrier;

double output(const carrier::Layer& layer, double x) {
  return layer.gain * (std::tanh(layer.alpha * x + layer.shift) - std::tanh(layer.shift));
}

double measured_slope(const carrier::Layer& layer, double offset) {
  const double step = 1e-4 / layer.alpha;
  return (output(layer, offset + step) - output(layer, offset - step)) / (2 * step);
}

TEST(Carrier, AnOffsetMakesTheSlopeOneOverSigma) {
  for (const carrier::Layer& layer :
       {carrier::Layer{0.01, 80, 1}, carrier::Layer{0.002, 2300, 2}}) {
    const std::vector sigmas{1.5, 3.0, 10.0, 900.0};
    const std::vector offsets = carrier::offsets(layer, sigmas);
    for (std::size_t i = 0; i < sigmas.size(); ++i) {
      EXPECT_NEAR(measured_slope(layer, offsets[i]) * sigmas[i], 1, 1e-6);
    }
  }
}

TEST(Carrier, ASigmaBeyondTheCurveGetsAFiniteOffset) {
  const std::vector sigmas{0.0, 1e-9, std::numeric_limits<double>::infinity()};
  for (const double offset : carrier::offsets({0.01, 238, 1}, sigmas)) {
    EXPECT_TRUE(std::isfinite(offset));
  }
}

TEST(Carrier, BadArgumentsAreRefused) {
  const carrier::Layer layer{1, 1, 1};
  EXPECT_THROW((void)carrier::offsets({0, 1, 1}, std::vector{1.0}), std::invalid_argument);
  EXPECT_THROW((void)carrier::offsets({1, std::nan(""), 1}, {}), std::invalid_argument);
  EXPECT_EQ(dyt_carrier_offsets(nullptr, 0, nullptr, nullptr), DYT_ERROR_ARGUMENT);
  EXPECT_EQ(dyt_carrier_offsets(&layer, -1, nullptr, nullptr), DYT_ERROR_ARGUMENT);
  EXPECT_EQ(dyt_carrier_offsets(&layer, 1, nullptr, nullptr), DYT_ERROR_ARGUMENT);
}

}  // namespace
