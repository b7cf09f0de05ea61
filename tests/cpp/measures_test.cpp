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
#include "measures/distributions.hpp"
#include "measures/labelled.hpp"

// A name of its own, since all tests are compiled as one file.
namespace dyt::measures::measures_test {
namespace {

using namespace compared;
using Reals = std::vector<double>;

long double exact_normaliser(const Row& logits) {
  long double sum = 0;
  for (const long double logit : logits) sum += std::exp(logit);
  return std::log(sum);
}

double exact_divergence(const Row& converted, const Row& original) {
  const long double ours = exact_normaliser(converted);
  const long double theirs = exact_normaliser(original);
  long double sum = 0;
  for (std::size_t i = 0; i < original.size(); ++i) {
    const long double log_p = original[i] - theirs;
    sum += std::exp(log_p) * (log_p - (converted[i] - ours));
  }
  return static_cast<double>(sum);
}

TEST(Logits, DivergenceMatchesLongDoubleAtAnySize) {
  std::mt19937 random(1);
  for (const std::size_t size : {1, 2, 3, 5, 17, 255, 256, 257, 1001, 50257}) {
    for (const double noise : {0.01, 3.0}) {
      Row original(size);
      Row converted(size);
      for (std::size_t i = 0; i < size; ++i) {
        original[i] = static_cast<float>(4 * normal(random) - 100);
        converted[i] = static_cast<float>(original[i] + noise * normal(random) + 250);
      }
      const Distributions found = compare_logits(converted, original);
      const double wanted = exact_divergence(converted, original);
      EXPECT_NEAR(found.divergence, wanted, 1e-6 * (1 + wanted)) << size;
      EXPECT_NEAR(found.original.log_normaliser, exact_normaliser(original), 1e-6) << size;
      EXPECT_EQ(found.original.choice, std::ranges::max_element(original) - original.begin());
      EXPECT_EQ(found.converted.choice, std::ranges::max_element(converted) - converted.begin());
      EXPECT_EQ(compare_logits(original, original).divergence, 0);
    }
  }
}

TEST(Logits, TheFirstOfEqualLogitsIsChosen) {
  for (const int first : {0, 3, 255, 256, 599}) {
    Row logits(601, -1);
    logits[first] = logits[first + 1] = logits[600] = 2;
    EXPECT_EQ(compare_logits(logits, logits).original.choice, first);
  }
}

TEST(Logits, MinusInfinityRulesAClassOut) {
  const Row two_of_three{0, -kInfinity, 0};
  EXPECT_EQ(compare_logits(two_of_three, two_of_three).divergence, 0);
  EXPECT_NEAR(compare_logits(Row(3), two_of_three).divergence, std::log(1.5), 1e-7);
  EXPECT_EQ(compare_logits(two_of_three, Row(3)).divergence, kInfinity);
  const Row extreme{3e38F, -3e38F};
  EXPECT_EQ(compare_logits(extreme, extreme).divergence, 0);
}

TEST(Logits, NanOrPlusInfinityAnywhereGivesNan) {
  const Row good(7);
  std::vector<Row> rows{Row(7, kNan), Row(7, -kInfinity)};
  for (std::size_t at = 0; at < good.size(); ++at) {
    for (const float bad : {kNan, kInfinity}) rows.emplace_back(good)[at] = bad;
  }
  for (const Row& row : rows) {
    const Distributions found = compare_logits(row, good);
    EXPECT_TRUE(std::isnan(found.divergence));
    EXPECT_LT(found.converted.choice, 7);
    EXPECT_TRUE(std::isnan(compare_logits(good, row).original.log_normaliser));
  }
}

std::int64_t edits_by_trying_all(std::span<const std::int64_t> from,
                                 std::span<const std::int64_t> to) {
  if (from.empty() || to.empty()) return std::ssize(from) + std::ssize(to);
  return std::min({edits_by_trying_all(from.subspan(1), to) + 1,
                   edits_by_trying_all(from, to.subspan(1)) + 1,
                   edits_by_trying_all(from.subspan(1), to.subspan(1)) + (from[0] != to[0])});
}

TEST(Answers, EditDistanceMatchesBruteForce) {
  std::mt19937 random(2);
  for (std::size_t trial = 0; trial < 196; ++trial) {
    const Numbers from = random_below<std::int64_t>(random, trial % 7, 3);
    const Numbers to = random_below<std::int64_t>(random, trial / 7 % 7, 3);
    EXPECT_EQ(edit_distance(from, to), edits_by_trying_all(from, to));
  }
}

TEST(Answers, TheLikeliestSpanMatchesBruteForce) {
  std::mt19937 random(3);
  for (std::size_t size = 1; size <= 80; ++size) {
    Row starts = random_below<float>(random, size, 9);
    const Row ends = random_below<float>(random, size, 9);
    // Early starts are likelier, so that the limit on the length matters.
    starts[0] += static_cast<float>(size % 3);
    std::array<bool, 80> allowed{};
    for (bool& flag : allowed) flag = size % 2 == 0 || random() % 4 > 0;
    Span wanted;
    float highest = -1;
    for (std::int64_t first = 0; first < std::ssize(starts); ++first) {
      for (std::int64_t last = first; last < std::ssize(starts); ++last) {
        const bool has_gap = std::count(&allowed[first], &allowed[last] + 1, false) > 0;
        if (has_gap || last - first >= 30 || starts[first] + ends[last] <= highest) continue;
        highest = starts[first] + ends[last];
        wanted = {first, last};
      }
    }
    EXPECT_EQ(likeliest_span(starts, ends, allowed), wanted) << size;
  }
}

// The first and the last word of each entity.
Numbers ends_of_entities(const std::vector<std::string>& tags) {
  Numbers choices(tags.size());
  std::iota(choices.begin(), choices.end(), 0);
  Numbers ends;
  for (const Span& span : TagSet(tags).entities(choices)) {
    ends.insert(ends.end(), {span.first, span.last});
  }
  return ends;
}

TEST(Answers, EntitiesAreReadInEveryScheme) {
  EXPECT_EQ(ends_of_entities({"B-PER", "I-PER", "B-PER", "O", "I-LOC", "I-LOC", "I-PER"}),
            (Numbers{0, 1, 2, 2, 4, 5, 6, 6}));
  EXPECT_EQ(ends_of_entities({"S-PER", "I-PER", "E-PER", "I-PER", "S-PER", "B-LOC", "E-LOC"}),
            (Numbers{0, 0, 1, 2, 3, 3, 4, 4, 5, 6}));
  EXPECT_EQ(ends_of_entities({"U_X", "B_X", "I_X", "L_X", "L_X"}), (Numbers{0, 0, 1, 3, 4, 4}));
  EXPECT_EQ(ends_of_entities({"PER", "PER", "LOC", "O", "LOC"}), (Numbers{0, 1, 2, 2, 4, 4}));
  EXPECT_EQ(ends_of_entities({"B", "I", "I", "B", "O", "I"}), (Numbers{0, 2, 3, 3, 5, 5}));
  EXPECT_EQ(ends_of_entities({"O", "O"}), Numbers{});
}

TEST(Measures, EachExampleCountsAlikeAndPaddingDoesNot) {
  Comparison comparison(Kind::next_token);
  const Row ours{0, 1, 2, 0, kNan, kNan, /**/ 0, 3, 9, 9, 9, 9, /**/ 1, 0, 1, 0, 1, 0};
  const Row theirs{1, 0, 1, 0, 0, 0, /**/ 0, 1, kNan, 0, 0, 5, /**/ 0, 1, 0, 1, 0, 1};
  const std::array scored{true, true, false, true, true, false, false, false, false};
  comparison.add({ours, theirs, scored, 3, 3, 2});
  const double first = (exact_divergence({0, 1}, {1, 0}) + exact_divergence({2, 0}, {1, 0})) / 2;
  const double second = exact_divergence({0, 3}, {0, 1});
  const Summary found = comparison.summary(Measure::divergence);
  EXPECT_NEAR(found.mean, (first + second) / 2, 1e-6);
  EXPECT_NEAR(found.median, (first + second) / 2, 1e-6);
  EXPECT_NEAR(found.worst, std::max(first, second), 1e-6);
  EXPECT_EQ(comparison.mean(Measure::agreement), 0.75);
  EXPECT_EQ(comparison.counted_examples(), 2);
  EXPECT_FALSE(comparison.overflowed());
}

TEST(Measures, AnExecutorChangesNothing) {
  constexpr dyt_executor kOneByOne{[](void*, std::int64_t count, dyt_task task, void* closure) {
                                     for (std::int64_t i = count; i > 0; --i)
                                       task(i - 1, i, closure);
                                     return 0;
                                   },
                                   nullptr};
  std::mt19937 random(7);
  const Row ours = random_below<float>(random, 90000, 9);
  const Row theirs = random_below<float>(random, 90000, 9);
  const std::array scored{true, false, true};
  Comparison alone(Kind::next_token), shared(Kind::next_token);
  alone.add({ours, theirs, scored, 1, 3, 30000});
  shared.add({ours, theirs, scored, 1, 3, 30000}, &kOneByOne);
  EXPECT_GT(alone.mean(Measure::divergence), 1);
  EXPECT_EQ(shared.mean(Measure::divergence), alone.mean(Measure::divergence));
}

TEST(Measures, LossesStayWithTheirExamplesWhereSomeHaveNoTargets) {
  Comparison comparison(Kind::next_token);
  const float three = std::log(3.0F);
  add(comparison, {0, 0}, {0, 0});
  add(comparison, {0, 0, 0, 0}, {three, 0, 0, 0}, {true, true}, {0, -1});
  add(comparison, {0, 0}, {0, 0});
  EXPECT_EQ(comparison.totals(Measure::loss).counts, (Reals{0, 1, 0}));
  EXPECT_NEAR(comparison.mean(Measure::loss), -std::log(0.5), 1e-6);
  EXPECT_NEAR(comparison.mean(Measure::original_loss), -std::log(0.75), 1e-6);
  EXPECT_NEAR(comparison.mean(Measure::loss_gap), std::log(1.5), 1e-6);
}

TEST(Measures, KappaMatchesAHandCount) {
  Comparison comparison(Kind::classes);
  for (const auto& [ours, theirs, times] :
       {std::array{0, 0, 20}, {0, 1, 5}, {1, 0, 10}, {1, 1, 15}}) {
    for (int i = 0; i < times; ++i) add_choices(comparison, {ours}, {theirs});
  }
  EXPECT_NEAR(comparison.mean(Measure::agreement), 0.7, 1e-12);
  EXPECT_NEAR(comparison.mean(Measure::kappa), (0.7 - 0.5) / (1 - 0.5), 1e-12);
  EXPECT_EQ(comparison.varied_examples(), 20);
}

TEST(Measures, ATaggersAnswersDifferByTheirOrderAndNotByTheirLength) {
  Comparison comparison(Kind::classes);
  for (const Numbers& words : {Numbers{0}, {0, 0}, {0, 0, 0}})
    add_choices(comparison, words, words);
  EXPECT_EQ(comparison.varied_examples(), 0);
  EXPECT_TRUE(std::isnan(comparison.mean(Measure::kappa)));

  Comparison mixed(Kind::classes);
  for (const Numbers& words : {Numbers{0, 1}, {1, 0}, {0, 1, 0}}) add_choices(mixed, words, words);
  EXPECT_EQ(mixed.varied_examples(), 2);
}

TEST(Measures, AnEntityCountsOnlyWithItsEndsAndItsType) {
  const std::vector<std::string> names{"O", "B-PER", "I-PER", "B-LOC"};
  Comparison comparison(Kind::entities, names);
  add_choices(comparison, {1, 2, 0, 1}, {1, 2, 0, 3}, 4);
  add_choices(comparison, {1, 0, 3}, {1, 2, 0}, 4);
  add_choices(comparison, {0, 0}, {0, 0}, 4);
  EXPECT_NEAR(comparison.mean(Measure::entity_f1), 2.0 * 1 / (4 + 3), 1e-12);
  EXPECT_EQ(comparison.worst_first(), (Numbers{1, 0, 2}));
}

TEST(Measures, EachLabelIsAChoiceOfItsOwn) {
  Comparison comparison(Kind::labels);
  add(comparison, {3, 1, -1}, {1, -1, -3});
  add(comparison, {1, 1, 1}, {kNan, kNan, kNan});
  EXPECT_NEAR(comparison.mean(Measure::label_f1), 2.0 / 3, 1e-12);
  const double wanted = exact_divergence({3, 0}, {1, 0}) + exact_divergence({1, 0}, {-1, 0}) +
                        exact_divergence({-1, 0}, {-3, 0});
  EXPECT_NEAR(comparison.mean(Measure::divergence), wanted, 1e-6);
}

TEST(Measures, SpansScoreTheirSharedTokens) {
  Comparison comparison(Kind::span);
  // The first token would win, but is the question's.
  add(comparison, {9, 9, 0, 0, 5, 0, 0, 0, 0, 5}, {9, 9, 5, 0, 0, 5, 0, 0, 0, 0},
      {false, true, true, true, true});
  add(comparison, {5, 5, 0, 0, 0, 0}, {0, 0, 0, 0, 5, 5}, {true, true, true});
  add(comparison, {1, 1}, {1, 1}, {false});
  EXPECT_EQ(comparison.answers(0).converted, (Numbers{2, 4, 0}));
  EXPECT_EQ(comparison.answers(0).original, (Numbers{1, 2, 0}));
  EXPECT_NEAR(comparison.mean(Measure::span_f1), (2.0 * 1 / (3 + 2) + 0) / 2, 1e-12);
}

TEST(Measures, CosinesHoldForHugeAndForZeroEmbeddings) {
  Comparison comparison(Kind::embedding);
  add(comparison, {3e37F, 4e37F, 0, 1}, {1e38F, 0, 0, -2}, {true, true});
  add(comparison, {0, 0, 0, 0}, {0, 0, 1, 0}, {true, true});
  EXPECT_NEAR(comparison.values(Measure::cosine)[0], 0.6, 1e-7);
  EXPECT_EQ(comparison.values(Measure::cosine)[1], 1);
  EXPECT_EQ(comparison.values(Measure::class_token_cosine), (Reals{-1, 0}));
  EXPECT_FALSE(comparison.overflowed());
}

TEST(Measures, ErrorsAreRelativeToTheSizeOfAllExamples) {
  Comparison comparison(Kind::values);
  add(comparison, {6, 8}, {6, 8});
  add(comparison, {3, 4}, {0, 0});
  EXPECT_NEAR(comparison.values(Measure::relative_error)[1], 5 / std::sqrt(100.0 / 2), 1e-12);
}

TEST(Measures, AScoreThatDoesNotCountIsNotRanked) {
  Comparison comparison(Kind::score);
  for (const auto& [ours, theirs] : {std::array{1.0F, 1.0F}, {3, 2}, {2, 3}, {4, 4}, {9, kNan}}) {
    add(comparison, {ours}, {theirs});
  }
  add(comparison, {-9}, {9}, {false});
  EXPECT_NEAR(comparison.mean(Measure::rank_correlation), 1 - 6.0 * 2 / (4 * 15), 1e-12);
  EXPECT_EQ(comparison.varied_examples(), 3);
}

TEST(Measures, TextsAgreeInTheWordsThatNeedNoEdit) {
  Comparison comparison(Kind::text);
  EXPECT_THROW(comparison.add_text({}), std::invalid_argument);
  for (int i = 0; i < 4; ++i) add_choices(comparison, {0}, {0});
  comparison.add_text({{1, 2, 9, 4, 5}, {1, 2, 3, 4}});
  comparison.add_text({{}, {}});
  comparison.add_text({{}, {7}});
  EXPECT_NEAR(comparison.mean(Measure::text_agreement), 3.0 / (5 + 1), 1e-12);
  EXPECT_EQ(comparison.values(Measure::text_agreement), (Reals{0.6, 1, 0, 1}));
}

TEST(Measures, WrongSizesThrowAndAddNothing) {
  Comparison comparison(Kind::classes);
  EXPECT_THROW(add(comparison, {0}, {0, 1}), std::invalid_argument);
  EXPECT_THROW(add(comparison, {}, {}), std::invalid_argument);
  EXPECT_THROW(add(comparison, {0, 1}, {0, 1}, {true}, {2}), std::invalid_argument);
  EXPECT_EQ(comparison.examples(), 0);
  add(comparison, {0, 1}, {0, 1});
  EXPECT_THROW((void)comparison.mean(Measure::agreement, Reals{1, 1}), std::invalid_argument);
  for (const Kind kind : {Kind::entities, Kind::span, Kind::score}) {
    Comparison other(kind);
    EXPECT_THROW(add(other, Row(3), Row(3)), std::invalid_argument);
  }
  EXPECT_THROW(paired_accuracy(Reals(2), Reals(3)), std::invalid_argument);
  EXPECT_THROW(paired_rate(Reals(2), Reals(2), Reals(3)), std::invalid_argument);
}

}  // namespace
}  // namespace dyt::measures::measures_test
