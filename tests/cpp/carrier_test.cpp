#include "dyt/carrier.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <numeric>
#include <random>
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

TEST(Carrier, TheUsualTokenNeedsNoOffset) {
  const carrier::Layer layer = carrier::make_layer(carrier::choose(DYT_FLOAT32), 0.7, 3);
  const double rounding = std::ldexp(1, -8);  // of the gain, which bfloat16 must hold exactly
  EXPECT_NEAR(3 * measured_slope(layer, 0), 1, rounding);
  EXPECT_NEAR(carrier::offsets(layer, std::vector{3.0})[0] * layer.alpha, 0, rounding);
}

TEST(Carrier, AnOffsetMakesTheSlopeOneOverSigma) {
  for (const dyt_carrier_form form : {DYT_CARRIER_PLAIN, DYT_CARRIER_MEASURING, DYT_CARRIER_WIDE}) {
    const carrier::Layer layer = carrier::make_layer(carrier::choose(DYT_FLOAT32, form), 2, 3);
    const std::vector sigmas{1.5, 3.0, 10.0, 900.0};
    const std::vector offsets = carrier::offsets(layer, sigmas);
    for (std::size_t i = 0; i < sigmas.size(); ++i) {
      EXPECT_NEAR(measured_slope(layer, offsets[i]) * sigmas[i], 1, 1e-6);
    }
  }
}

TEST(Carrier, ASigmaBeyondTheCurveGetsAFiniteOffset) {
  const carrier::Layer layer = carrier::make_layer(carrier::choose(DYT_FLOAT32), 1, 1);
  const std::vector sigmas{0.0, 1e-9, std::numeric_limits<double>::infinity()};
  for (const double offset : carrier::offsets(layer, sigmas)) EXPECT_TRUE(std::isfinite(offset));
}

TEST(Carrier, AWideTokenGetsItsRealSlopeRight) {
  const carrier::Layer layer{0.1, 30, 1};
  std::mt19937 random(0);
  std::exponential_distribution<float> skewed(1);
  std::vector<float> signal(64);
  for (float& x : signal) x = skewed(random);
  const float mean = std::reduce(signal.begin(), signal.end()) / 64;
  for (float& x : signal) x -= mean;
  const float square = std::inner_product(signal.begin(), signal.end(), signal.begin(), 0.0F);
  std::vector<float> probe = signal;
  for (float& x : probe) x /= square;
  const auto real_slope = [&](double offset) {
    double sum = 0;
    for (std::size_t i = 0; i < 64; ++i) sum += probe[i] * output(layer, signal[i] + offset);
    return sum;
  };

  const std::vector sigma{2.0};
  EXPECT_GT(std::abs(2 * real_slope(carrier::offsets(layer, sigma)[0]) - 1), 0.03);
  EXPECT_NEAR(2 * real_slope(carrier::token_offsets(layer, signal, probe, sigma)[0]), 1, 2e-3);
}

TEST(Carrier, ScalesShrinkLargeDirectionsAndStopGrowingForUnusedOnes) {
  const std::vector scales = carrier::scales(std::vector{0.0, 1.0, 4.0, 16.0, 256.0});
  const std::vector expected{1.0, 1.0, std::sqrt(0.5), 0.5, 0.25};
  for (std::size_t i = 0; i < scales.size(); ++i) EXPECT_NEAR(scales[i], expected[i], 1e-12);
}

TEST(Carrier, SmallerSpreadsGetALargerCompensator) {
  const carrier::Settings usual = carrier::choose(DYT_FLOAT32, DYT_CARRIER_MEASURING);
  const auto compensator = [&](double spread) {
    return carrier::balanced(usual, std::vector(60, spread)).compensator;
  };
  EXPECT_EQ(compensator(100), usual.compensator);
  EXPECT_GT(compensator(2), usual.compensator);
  EXPECT_DOUBLE_EQ(compensator(1), 4 * compensator(2));
}

TEST(Carrier, HingesTurnOnOneAfterAnotherAsSigmaGrows) {
  for (const dyt_carrier_form form : {DYT_CARRIER_PLAIN, DYT_CARRIER_WIDE}) {
    const carrier::Layer layer = carrier::make_layer(carrier::choose(DYT_FLOAT32, form), 2, 1);
    const carrier::Hinges hinges = carrier::hinges(layer);
    std::vector<int> counts;
    for (const double offset :
         carrier::offsets(layer, std::vector{0.6, 1.0, 1.3, 2.2, 4.0, 99.0})) {
      int& on = counts.emplace_back(0);
      for (std::size_t i = 0; i < hinges.slopes.size(); ++i) {
        on += hinges.slopes.at(i) * output(layer, offset) + hinges.biases.at(i) > 0 ? 1 : 0;
      }
    }
    EXPECT_EQ(counts, (std::vector{1, 2, 3, 4, 5, 6}));
  }
}

TEST(Carrier, AlphaMayFallFurtherThanItMayRise) {
  const carrier::Settings settings = carrier::choose(DYT_FLOAT32, DYT_CARRIER_WIDE);
  const carrier::Layer layer = carrier::make_layer(settings, 1, 1);
  EXPECT_EQ(carrier::stretched(settings, layer, 100).alpha, 2 * layer.alpha);
  EXPECT_EQ(carrier::stretched(settings, layer, -1).alpha, layer.alpha / 16);
}

TEST(Carrier, ANarrowerTypeGetsASmallerOffset) {
  EXPECT_LT(carrier::choose(DYT_BFLOAT16).flatness, carrier::choose(DYT_FLOAT16).flatness);
}

TEST(Carrier, BadArgumentsAreRefused) {
  const carrier::Settings settings = carrier::choose(DYT_FLOAT32);
  const std::vector<float> three(3);
  EXPECT_THROW((void)carrier::choose(DYT_BFLOAT16, DYT_CARRIER_MEASURING), std::invalid_argument);
  EXPECT_THROW((void)carrier::make_layer(settings, 0, 1), std::invalid_argument);
  EXPECT_THROW((void)carrier::make_layer(settings, 1, std::nan("")), std::invalid_argument);
  EXPECT_THROW((void)carrier::scales(std::vector{1.0, std::nan("")}), std::invalid_argument);
  EXPECT_THROW((void)carrier::offsets({0, 1, 1}, std::vector{1.0}), std::invalid_argument);
  EXPECT_THROW((void)carrier::token_offsets({1, 1, 1}, three, three, std::vector{1.0, 2.0}),
               std::invalid_argument);
  EXPECT_EQ(dyt_carrier_choose(DYT_FLOAT32, 0, nullptr), DYT_ERROR_ARGUMENT);
  EXPECT_EQ(dyt_carrier_scales(-1, nullptr, nullptr), DYT_ERROR_ARGUMENT);
}

}  // namespace
