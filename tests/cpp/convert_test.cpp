#include "convert/convert.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <random>
#include <set>

#include "convert/choice.hpp"
#include "convert/curves.hpp"
#include "convert/data.hpp"
#include "convert/offsets.hpp"
#include "convert/regression.hpp"
#include "plain_algebra.hpp"
#include "toy_model.hpp"

namespace dyt::converter::test {
namespace {

double relative_error(const Matrix& found, const Matrix& wanted) {
  double errors = 0;
  double squares = 0;
  for (Index i = 0; i < found.rows(); ++i) {
    for (Index c = 0; c < found.columns(); ++c) {
      errors += std::pow(found[i][c] - wanted[i][c], 2);
      squares += std::pow(wanted[i][c], 2);
    }
  }
  return std::sqrt(errors / squares);
}

// As an engine would, from the description in convert.hpp.
Matrix entered(const CarriedStream& stream, const Matrix& x) {
  Matrix y = stream.stream.is_post_norm ? x.copy() : through({stream.encode, Vector(kChannels)}, x);
  const auto [alpha, gain, start] = stream.entrance;
  for (Index i = 0; i < x.rows(); ++i) {
    const float sigma = std::sqrt(mean_square(x[i]) - std::pow(sum(x[i]) / kChannels, 2.0F));
    shift(y[i], (std::acosh(std::sqrt(std::max(sigma * alpha * gain, 1.04F))) - start) / alpha);
  }
  return y;
}

// Of the converted model's output, on tokens that the fit has not seen.
double error_after(ToyModel model, const Options& options) {
  PlainAlgebra algebra;
  const Conversion result = convert(model, algebra, options);
  Matrix theirs = tokens_of_many_sizes(300, 1);
  Matrix ours = result.carried.empty() ? theirs : entered(result.carried[0], theirs);
  const auto squashed = [&](std::size_t norm) {
    return ToyPasses::squashed(result.layers.at(model.norms()[norm].module), ours);
  };
  const std::size_t blocks = model.norms().size() - 1;
  for (std::size_t i = 0; i < blocks; ++i) {
    theirs = model.original.next(i, theirs, layer_norm(theirs));
    ours = model.converted.next(i, ours, squashed(i));
  }
  ours = squashed(blocks);
  for (const CarriedStream& stream : result.carried) {
    if (stream.exit) ours = through(*stream.exit, ours);
  }
  return relative_error(ours, layer_norm(theirs));
}

TEST(Convert, RefittingBeatsCurvesAloneAndACarriedScaleBeatsBoth) {
  for (const bool is_post_norm : {false, true}) {
    for (const unsigned seed : {0U, 1U}) {
      const ToyModel model(is_post_norm, 3, seed);
      const double alone = error_after(model, {.uses_streams = false});
      const double refitted = error_after(model, {});
      const double carried = error_after(model, {.method = Method::carrier});
      EXPECT_LT(refitted, alone);
      EXPECT_LT(carried, 0.6 * refitted);
      EXPECT_LT(carried, 0.15);
    }
  }
}

TEST(Convert, OnlyABlockWithAMassiveNeuronGainsHingesForItsLogarithm) {
  ToyModel model(false, 3, 0);
  const double ordinary = error_after(model, {.method = Method::carrier});
  // It fires for one token in ten, and then multiplies that token's sigma by up to 30.
  scale(model.original.layers[0].weight[0], 200);
  model.original.layers[0].bias[0] = -200;
  EXPECT_LT(error_after(model, {.method = Method::carrier}), 1.5 * ordinary);
  PlainAlgebra algebra;
  convert(model, algebra, {.method = Method::carrier});
  EXPECT_EQ(model.converted.layers[0].weight.rows(), kChannels + 16);
  EXPECT_EQ(model.converted.layers[2].weight.rows(), kChannels + 8);
}

TEST(Convert, AutoFitsCurvesOnlyWhereTheyCouldWin) {
  const auto never = []() -> double { throw std::logic_error("it was fitted"); };
  const auto gives = [](double distance) { return [distance] { return distance; }; };
  EXPECT_TRUE(prefers_carrier({1, 0.5}, never, never));
  EXPECT_TRUE(prefers_carrier({2, 0.5}, gives(11), never));
  EXPECT_TRUE(prefers_carrier({2, 0.5}, gives(9), gives(2.6)));
  EXPECT_FALSE(prefers_carrier({2, 0.5}, gives(9), gives(2.4)));
  EXPECT_FALSE(prefers_carrier({std::numeric_limits<double>::infinity()}, gives(9), gives(9)));
}

TEST(Convert, ASecondFitIsTriedWhenInDoubtAndTakenWhenClearlyBetter) {
  const double infinity = std::numeric_limits<double>::infinity();
  EXPECT_TRUE(beats({1, 2}, {1, 3}));
  EXPECT_FALSE(beats({2, 1}, {1, 9}));  // It is worse by one measure.
  EXPECT_TRUE(beats({1, 2}, {infinity}));
  EXPECT_FALSE(is_in_doubt({1, 1}, {2, 2}));
  EXPECT_TRUE(is_in_doubt({1, 1.1}, {2, 2}));
  EXPECT_TRUE(is_in_doubt({1, 1}, {infinity}));
  EXPECT_TRUE(prefers_second({10}, {8.9}, {20}));
  EXPECT_FALSE(prefers_second({10}, {9.5}, {20}));
  EXPECT_TRUE(prefers_second({10}, {9.5}, {9.8}));  // Only the second is ahead of the swap.
}

TEST(Convert, AddedTextsFitTheModelAndHaveTokensThatTheDataLacks) {
  std::mt19937 random(0);
  for (int trial = 0; trial < 50; ++trial) {
    const auto up_to = [&](Index most) { return static_cast<Index>(1 + random() % most); };
    const Index longest = up_to(40), positions = longest + up_to(3000);
    std::vector<std::int64_t> tokens(up_to(5000));
    std::ranges::generate(tokens, [&] { return random() % 10; });
    std::set<Index> lengths, ids;
    for (const Texts& texts : more_texts(tokens, longest, 1000, positions)) {
      EXPECT_EQ(std::ssize(texts.ids) % texts.length, 0);
      lengths.insert(texts.length);
      ids.insert(texts.ids.begin(), texts.ids.end());
    }
    EXPECT_EQ(*lengths.begin(), 1);
    EXPECT_EQ(*lengths.rbegin(), std::min<Index>(positions, 2048));
    EXPECT_TRUE(*ids.begin() >= 0 && *ids.rbegin() >= 10 && *ids.rbegin() < 1000);
  }
}

TEST(Convert, CurvesAloneChangeNoLinearLayer) {
  ToyModel model(false, 2, 0);
  PlainAlgebra algebra;
  EXPECT_EQ(convert(model, algebra, {.uses_streams = false}).layers.size(), 3);
  for (std::size_t i = 0; i < model.original.layers.size(); ++i) {
    EXPECT_EQ(model.converted.layers[i].weight.data(), model.original.layers[i].weight.data());
  }
}

TEST(Convert, ACarriedLayersValuesSurviveACastToBfloat16) {
  ToyModel model(true, 2, 0);
  PlainAlgebra algebra;
  for (const auto& [norm, layer] : convert(model, algebra, {.method = Method::carrier}).layers) {
    for (const float value : {layer.alpha, layer.shift, layer.weight[3], layer.bias[5]}) {
      EXPECT_EQ(std::bit_cast<std::uint32_t>(value) & 0xFFFFU, 0);
    }
  }
}

TEST(Convert, WhatItCannotTakeIsNamed) {
  ToyModel model(false, 1, 0);
  PlainAlgebra algebra;
  EXPECT_THROW(convert(model, algebra, {Method::carrier, Squash::erf}), Unsuitable);
  model.tokens[7][3] = std::numeric_limits<float>::quiet_NaN();
  try {
    convert(model, algebra, {});
    ADD_FAILURE();
  } catch (const std::invalid_argument& error) {
    EXPECT_TRUE(std::string(error.what()).starts_with("the input of norm0 has a NaN"));
  }
}

class Fits : public testing::Test {
 protected:
  ToyModel model{false, 1, 0};
  PlainAlgebra algebra;
  Options options;
  Work work{model, algebra, options};
  std::mt19937 random{3};

  Regression regression(const Matrix& features, Vector weights, Vector ranges = {}) {
    const Stop stop{0, true, features.rows(), 0, features.rows()};
    return {work, stop, features, std::move(weights), std::move(ranges)};
  }
};

TEST_F(Fits, ARegressionFindsAMapThatIsThereAndLittleInNoise) {
  const Matrix features = Matrix::gaussian(400, 40, random);
  const Affine truth{Matrix::gaussian(3, 40, random), {5, -2, 0}};
  const Affine found = regression(features, Vector(400, 1)).fit(through(truth, features));
  EXPECT_LT(relative_error(found.weight, truth.weight), 1e-3);
  EXPECT_NEAR(found.bias[0], 5, 1e-2);

  // Plain least squares would give each weight a mean square of 1 / 360.
  const Affine none = regression(features, Vector(400, 1)).fit(Matrix::gaussian(400, 40, random));
  EXPECT_LT(mean_square(none.weight[0]), 0.1 / 360);
}

TEST_F(Fits, AHingeThatOneTokenBarelyReachesGetsNoLargeWeight) {
  const Matrix features = Matrix::gaussian(300, 2, random);
  for (Index i = 0; i < 300; ++i) features[i][1] = i == 0 ? 1 : 0;
  const Matrix noise = Matrix::gaussian(300, 1, random);
  noise[0][0] = 2;
  const auto at_its_range = [&](float share) {
    return 512 * regression(features, Vector(300, 1), {512}).fit(noise, {0, share}).weight[0][1];
  };
  EXPECT_GT(at_its_range(0), 500);
  EXPECT_LT(std::abs(at_its_range(1e-3F)), 0.02);
}

TEST_F(Fits, RaisingWeightsIsAsIfTheyHadBeenThereFromTheStart) {
  const Matrix features = Matrix::gaussian(300, 8, random);
  const Matrix targets = Matrix::gaussian(300, 1, random);
  targets.add(features.column_range(0, 1));
  Vector weights(300, 1);
  Regression raised = regression(features, weights);
  raised.fit(targets);
  for (std::size_t i = 0; i < weights.size(); i += 30) weights[i] = 3;
  raised.raise_weights(weights);
  const Affine wanted = regression(features, weights).fit(targets);
  EXPECT_LT(relative_error(raised.fit(targets).weight, wanted.weight), 1e-3);
}

TEST_F(Fits, AWideTokenGetsItsRealSlopeRight) {
  const Slope slope{0.1F, 30, 1};
  const Matrix signal(1, 64);
  std::exponential_distribution<float> skewed(1);
  for (float& x : signal[0]) x = skewed(random);
  shift(signal[0], -sum(signal[0]) / 64);
  const auto real_slope = [&](double offset) {
    double total = 0;
    for (const float x : signal[0]) total += x * 30 * std::tanh(0.1 * (x + offset) + 1);
    return total / dot(signal[0], signal[0]);
  };
  EXPECT_GT(std::abs(2 * real_slope(offset_for(slope, 2)) - 1), 0.03);
  EXPECT_NEAR(2 * real_slope(offsets_for(algebra, slope, signal, {2})[0]), 1, 2e-3);
}

TEST_F(Fits, ASaturatedChannelDoesNotRunAwayWhenItLeavesSaturation) {
  for (const Fitting fitting : {Fitting::moments, Fitting::least_squares}) {
    const Matrix original = Matrix::gaussian(2000, kChannels, random);
    const Matrix x = original.copy();
    const auto fitted = [&] {
      CurveFit fit(work, model.norms()[0], fitting);
      fit.add(x, original);
      return fit.layer();
    };
    // Tokens of many sizes ask for a sharp curve. Channel 0 then goes where that is nearly flat.
    for (Index i = 0; i < x.rows(); ++i)
      scale(x[i], std::pow(10.0F, static_cast<float>(i) / 1000 - 1));
    const float alpha = fitted().alpha;
    for (Index i = 0; i < x.rows(); ++i) x[i][0] = (4 + 0.1F * original[i][0]) / alpha;
    const Dyt layer = fitted();
    EXPECT_GT(layer.alpha * 3.5 / alpha, 2.5);
    EXPECT_LT(std::abs(layer.bias[0]), 5 * std::sqrt(kChannels));  // A norm stays below that root.
  }
}

}  // namespace
}  // namespace dyt::converter::test
