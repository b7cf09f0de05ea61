#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "compared.hpp"
#include "measures/labelled.hpp"

// A name of its own, since all tests are compiled as one file.
namespace dyt::measures::statistics_test {
namespace {

using namespace compared;
using Reals = std::vector<double>;

double naive_spearman(const Reals& xs, const Reals& ys) {
  const auto centred_rank = [](const Reals& all, double value) {
    long double rank = 0;
    for (const double other : all) rank += other < value ? 1 : other == value ? 0.5 : 0;
    return rank - static_cast<long double>(all.size()) / 2;
  };
  long double xy = 0, xx = 0, yy = 0;
  for (std::size_t i = 0; i < xs.size(); ++i) {
    const long double x = centred_rank(xs, xs[i]), y = centred_rank(ys, ys[i]);
    xy += x * y;
    xx += x * x;
    yy += y * y;
  }
  return static_cast<double>(xy / std::sqrt(xx * yy));
}

TEST(Statistics, SpearmanWithTiesMatchesTheNaiveOneAndAWeightIsACopy) {
  std::mt19937 random(4);
  for (unsigned size = 12; size < 50; ++size) {
    const Reals xs = random_below<double>(random, size, 2 + size % 9);
    const Reals ys = random_below<double>(random, size, 2 + size % 23);
    const RankCorrelation correlation(xs, ys);
    EXPECT_NEAR(correlation(Reals(size, 1)), naive_spearman(xs, ys), 1e-12);

    const Reals weights = random_below<double>(random, size, 4);
    Reals copied_xs, copied_ys;
    for (std::size_t i = 0; i < size; ++i) {
      copied_xs.insert(copied_xs.end(), static_cast<std::size_t>(weights[i]), xs[i]);
      copied_ys.insert(copied_ys.end(), static_cast<std::size_t>(weights[i]), ys[i]);
    }
    EXPECT_NEAR(correlation(weights), naive_spearman(copied_xs, copied_ys), 1e-12);
  }
}

TEST(Statistics, CorrelationIsZeroForEqualScoresAndUndefinedForAnEqualReference) {
  const Reals rising{1, 2, 3}, flat{1, 1, 1};
  EXPECT_EQ(RankCorrelation(flat, rising)(flat), 0);
  EXPECT_TRUE(std::isnan(RankCorrelation(rising, flat)(flat)));
  EXPECT_TRUE(std::isnan(RankCorrelation(Reals{1, kNan, 3}, rising)(flat)));
}

struct KnownInterval {
  int hits, count;
  double low, high;
};

TEST(Statistics, WilsonsIntervalHasThePublishedValues) {
  // Newcombe (1998), "Two-sided confidence intervals for the single proportion".
  for (const auto& [hits, count, low, high] : {KnownInterval{81, 263, 0.2553, 0.3662},
                                               {15, 148, 0.0624, 0.1605},
                                               {0, 20, 0, 0.1611},
                                               {1, 29, 0.0061, 0.1718}}) {
    EXPECT_NEAR(binomial_interval(hits, count).low, low, 1e-4);
    EXPECT_NEAR(binomial_interval(hits, count).high, high, 1e-4);
  }
}

TEST(Intervals, OfAgreementAreThoseOfClopperAndPearson) {
  for (const auto& [hits, count, low, high] : {KnownInterval{81, 263, 0.2527, 0.3676},
                                               {15, 148, 0.0578, 0.1617},
                                               {0, 20, 0, 0.1684},
                                               {20, 20, 0.8316, 1},
                                               {1, 29, 0.0009, 0.1776}}) {
    Comparison comparison(Kind::classes);
    for (int i = 0; i < count; ++i) add_choices(comparison, {i < hits ? 0 : 1}, {0});
    const Interval found = comparison.interval(Measure::agreement);
    // The error of 2,000 draws is a few hundredths of the width.
    EXPECT_NEAR(found.low, low, 0.08 * (high - low)) << hits;
    EXPECT_NEAR(found.high, high, 0.08 * (high - low)) << hits;
  }
}

Comparison of_log_normal_errors(std::mt19937& random, double sigma) {
  Comparison comparison(Kind::next_token);
  for (int i = 0; i < 30; ++i) {
    add_divergences(comparison, 0.01 * std::exp(sigma * normal(random) - sigma * sigma / 2));
  }
  return comparison;
}

TEST(Intervals, CoverTheMeanOfAHeavyTailWhereStudentsDoNot) {
  std::mt19937 random(5);
  int covered = 0, covered_by_student = 0;
  for (int trial = 0; trial < 400; ++trial) {
    const Comparison comparison = of_log_normal_errors(random, 1.5);
    covered += comparison.interval(Measure::divergence).high >= 0.01;
    const double mean = comparison.mean(Measure::divergence);
    double squares = 0;
    for (const double x : comparison.values(Measure::divergence)) squares += std::pow(x - mean, 2);
    covered_by_student += mean + 2.045 * std::sqrt(squares / 29 / 30) >= 0.01;
  }
  EXPECT_GE(covered, 380);  // 391 are expected, give or take 3
  EXPECT_LE(covered_by_student, 340);
}

TEST(Intervals, AreNarrowForALightTail) {
  std::mt19937 random(6);
  const Summary found = of_log_normal_errors(random, 0.1).summary(Measure::divergence);
  EXPECT_LT(found.interval.low, found.mean);
  EXPECT_GT(found.interval.high, found.mean);
  EXPECT_LT(found.interval.high, 1.15 * found.mean);
}

TEST(Intervals, NeedTwoExamplesThatCount) {
  Comparison comparison(Kind::next_token);
  add_divergences(comparison, 0.1);
  add(comparison, {0, 1}, {0, 1}, {false});
  EXPECT_TRUE(std::isnan(comparison.interval(Measure::divergence).high));
}

TEST(Intervals, OfKappaKnowThatTheWordsOfAnExampleGoTogether) {
  Comparison comparison(Kind::classes);
  const Numbers words{0, 1, 0, 1, 0, 1, 0, 1};
  for (int i = 0; i < 20; ++i) add_choices(comparison, words, words);
  // Clopper and Pearson's 0.1684 for 20 examples, over the half that would differ by chance.
  EXPECT_NEAR(comparison.interval(Measure::kappa).low, 1 - 0.1684 / 0.5, 0.03);
}

TEST(Labelled, EqualAnswersStillLeaveDoubt) {
  const Reals right(100, 1);
  const Paired found = paired_accuracy(right, right);
  EXPECT_NEAR(found.original.interval.low, 0.9630, 1e-4);
  EXPECT_EQ(found.difference.value, 0);
  EXPECT_NEAR(found.difference.interval.high, 1 - std::pow(0.025, 0.01), 0.004);
  EXPECT_EQ(found.difference.interval.low, -found.difference.interval.high);
}

TEST(Labelled, OneLostExampleShowsNoDifferenceAndTwentyDo) {
  const Reals right(100, 1);
  for (const int lost : {1, 20}) {
    Reals converted = right;
    std::fill_n(converted.begin(), lost, 0);
    for (const Paired& found :
         {paired_accuracy(right, converted), paired_rate(right, converted, right)}) {
      EXPECT_NEAR(found.difference.value, -lost / 100.0, 1e-12);
      EXPECT_LT(found.difference.interval.low, found.difference.value);
      EXPECT_EQ(found.difference.interval.high < 0, lost == 20);
    }
  }
}

TEST(Labelled, FewExamplesGiveAValueAndNoInterval) {
  const Paired perplexity = paired_perplexity(Reals{1, 3}, Reals{2, 6}, Reals{1, 3});
  EXPECT_NEAR(perplexity.difference.value, std::exp(2) - std::exp(1), 1e-12);
  EXPECT_TRUE(std::isnan(perplexity.difference.interval.low));
  const Reals labels{1, 2, 3};
  EXPECT_NEAR(paired_rank_correlation(labels, Reals{1, 3, 2}, labels).difference.value, -0.5,
              1e-12);
  EXPECT_TRUE(std::isnan(paired_accuracy({}, {}).original.value));
}

}  // namespace
}  // namespace dyt::measures::statistics_test
