#include "measures/verdict.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <string>
#include <string_view>
#include <vector>

#include "compared.hpp"

// A name of its own, since all tests are compiled as one file.
namespace dyt::measures::verdict_test {
namespace {

using namespace compared;

testing::AssertionResult is(const Finding& found, std::string_view verdict,
                            std::string_view in_reason = "") {
  const bool holds =
      name_of(found.verdict) == verdict && found.reason.find(in_reason) != std::string::npos;
  return testing::AssertionResult(holds) << name_of(found.verdict) << ", because " << found.reason;
}

Comparison language_model(double nats, int examples = 30) {
  Comparison comparison(Kind::next_token);
  add_divergences(comparison, nats, examples);
  return comparison;
}

// The original alternates between two classes, and the converted model differs on the first few.
Comparison classifier(int examples, int wrong) {
  Comparison comparison(Kind::classes);
  for (int i = 0; i < examples; ++i) add_choices(comparison, {(i + (i < wrong)) % 2}, {i % 2});
  return comparison;
}

// `convert` gives the converted model's score from the original's.
Comparison ranker(float (*convert)(float)) {
  Comparison comparison(Kind::score);
  for (int i = -20; i < 20; ++i) {
    const auto score = static_cast<float>(i);
    add(comparison, {convert(score)}, {score});
  }
  return comparison;
}

Evidence under_stress(const Comparison& test, bool is_ordinary) {
  return {{}, {{"padded input", &test, is_ordinary}}, {}};
}

// Two uses, of which the second has the last `count` examples.
Evidence with_last_use(const Comparison& comparison, int count) {
  Use first{"the first prompt", {}}, last{"the last prompt", {}};
  for (std::int64_t left = comparison.examples(); left > 0; --left) {
    first.subset.push_back(left > count);
    last.subset.push_back(left <= count);
  }
  return {{}, {}, {first, last}};
}

TEST(Verdict, FollowsTheDivergenceOfALanguageModel) {
  EXPECT_TRUE(is(judge(language_model(0.05)), "close"));
  EXPECT_TRUE(is(judge(language_model(0.2)), "fair", "the limit for close is 0.1"));
  EXPECT_TRUE(is(judge(language_model(0.5)), "poor", "is 0.5, and the limit for fair is 0.3"));
}

TEST(Verdict, MustHoldForTheWholeInterval) {
  EXPECT_TRUE(is(judge(classifier(200, 0)), "close"));
  EXPECT_TRUE(is(judge(classifier(60, 0)), "fair", "may be"));
  EXPECT_TRUE(is(judge(classifier(40, 3)), "undecided", "crosses the limit for fair"));
  EXPECT_TRUE(is(judge(classifier(40, 7)), "undecided", "more likely poor than fair"));
  EXPECT_TRUE(is(judge(classifier(40, 16)), "poor"));
}

TEST(Verdict, OneOutlierRulesOutClose) {
  Comparison comparison = language_model(0.001, 200);
  add_divergences(comparison, 0.7);
  EXPECT_TRUE(is(judge(comparison), "fair", "on its worst example"));
  add_divergences(comparison, 3);
  EXPECT_TRUE(is(judge(comparison), "poor", "on a held-out example"));
}

TEST(Verdict, FewExamplesCanOnlyShowFailure) {
  EXPECT_TRUE(is(judge(language_model(0.01, 29)), "undecided", "and it has 29"));
  EXPECT_TRUE(is(judge(language_model(0.35, 3)), "undecided"));
  EXPECT_TRUE(is(judge(language_model(1.5, 5)), "poor"));
}

TEST(Verdict, ExamplesOfPaddingAreNoEvidence) {
  for (const int real : {0, 2}) {
    Comparison comparison = language_model(0.01, real);
    EXPECT_EQ(is_fair_on_average(comparison), real > 0);
    for (int i = 0; i < 40; ++i) add(comparison, {0, 1}, {0, 1}, {false});
    EXPECT_TRUE(is(judge(comparison), "undecided", "and it has " + std::to_string(real)));
    EXPECT_EQ(is_fair_on_average(comparison), real > 0);
  }
}

TEST(Verdict, NoKindHasOneWithoutExamples) {
  for (int kind = 0; kind <= static_cast<int>(Kind::values); ++kind) {
    EXPECT_TRUE(is(judge(Comparison(static_cast<Kind>(kind))), "undecided", "and it has 0"));
  }
}

TEST(Verdict, AnOriginalThatAlwaysAnswersAlikeDecidesNothing) {
  const std::vector<std::string> tags{"O", "B-PER"};
  Comparison classes(Kind::classes), entities(Kind::entities, tags), scores(Kind::score);
  for (int i = 0; i < 60; ++i) {
    add_choices(classes, {i < 9}, {i < 9});
    add_choices(entities, {0, i < 3}, {0, i < 3});
    add(scores, {2}, {2});
  }
  // Nor does padding pass for another answer.
  for (int i = 0; i < 20; ++i) add(classes, {0, 1}, {0, 1}, {false});
  for (const Comparison* comparison : {&classes, &entities, &scores}) {
    EXPECT_TRUE(is(judge(*comparison), "undecided", "the same answer"));
  }
}

TEST(Verdict, ATaggerThatLosesItsEntitiesIsPoorThoughMostWordsAgree) {
  const std::vector<std::string> tags{"O", "B-PER"};
  Comparison comparison(Kind::entities, tags);
  for (int i = 0; i < 40; ++i) {
    Numbers original(20);
    original[i % 20] = 1;
    add_choices(comparison, i % 4 == 0 ? original : Numbers(20), original);
  }
  EXPECT_GT(comparison.mean(Measure::agreement), 0.96);
  EXPECT_TRUE(is(judge(comparison), "poor", "the F1 of the entities is 0.4"));
}

TEST(Verdict, ARankerMustKeepItsOrderAndForCloseItsSize) {
  EXPECT_TRUE(is(judge(ranker([](float x) { return x + 0.1F; })), "close"));
  EXPECT_TRUE(is(judge(ranker([](float x) { return 2 * x; })), "fair", "relative error"));
  EXPECT_TRUE(is(judge(ranker([](float x) { return std::min(x, -10.0F); })), "poor", "rank"));
  EXPECT_TRUE(is(judge(ranker([](float) { return 0.0F; })), "poor", "rank"));
}

TEST(Verdict, AModelThatWritesIsJudgedByItsText) {
  Comparison comparison(Kind::text);
  add_divergences(comparison, 0.01, 40);
  EXPECT_TRUE(is(judge(comparison), "undecided", "own measure was not taken"));
  for (int i = 0; i < 40; ++i) comparison.add_text({{i, 100, 101}, {i, 102, 103}});
  EXPECT_TRUE(is(judge(comparison), "poor", "same words written"));
}

TEST(Verdict, DoubtLeavesOnlyFailure) {
  const Evidence evidence{"the text is not the task's", {}, {}};
  EXPECT_TRUE(is(judge(language_model(0.01), evidence), "undecided", "not the task's"));
  EXPECT_TRUE(is(judge(language_model(1), evidence), "poor"));
}

TEST(Verdict, NanOrInfinityIsPoorForEveryKindAndOnAnyInput) {
  const std::vector<std::string> tags{"O", "B-PER"};
  const Comparison good = language_model(0.01);
  for (int number = 0; number <= static_cast<int>(Kind::values); ++number) {
    for (const float bad : {kNan, kInfinity, -kInfinity}) {
      const auto kind = static_cast<Kind>(number);
      const std::size_t features = kind == Kind::score ? 1 : 2;
      Comparison broken(kind, tags);
      add(broken, Row(features, 1), Row(features, 1));
      add(broken, Row(features, bad), Row(features, 1));
      EXPECT_TRUE(is(judge(broken), "poor", "NaN")) << number;
      EXPECT_TRUE(is(judge(good, under_stress(broken, true)), "poor", "on padded input"));
      EXPECT_TRUE(is(judge(good, under_stress(broken, false)), "poor", "on padded input"));
      EXPECT_EQ(broken.total_distance(), kInfinity);
      EXPECT_EQ(broken.worst_first().front(), 1);
      EXPECT_FALSE(is_fair_on_average(broken));
    }
  }
}

TEST(Verdict, ARunawayIsPoorOnOrdinaryInputAndElseOnlyRulesOutClose) {
  const Comparison good = language_model(0.01);
  const Comparison runaway = language_model(50, 1);
  EXPECT_TRUE(is(judge(good, under_stress(runaway, true)), "poor", "reaches 50"));
  EXPECT_TRUE(is(judge(good, under_stress(runaway, false)), "fair", "reaches 50"));
  EXPECT_TRUE(is(judge(good, under_stress(language_model(1.5, 1), true)), "fair"));
  EXPECT_TRUE(is(judge(good, under_stress(language_model(0.5, 1), true)), "close"));
}

TEST(Verdict, TheClassTokenOrAllLabelsTogetherCanRunAway) {
  Comparison embedding(Kind::embedding), labels(Kind::labels);
  add(embedding, {1, 0, 0, 1}, {1, 0, 1, 0}, {true, true});
  add(labels, {45, 46}, {-5, -4});
  EXPECT_TRUE(is(judge(embedding), "poor", "class token reaches 0"));
  EXPECT_TRUE(is(judge(labels), "poor", "reaches"));
}

TEST(Verdict, OneBrokenUseIsNotHiddenByGoodOnes) {
  Comparison comparison = language_model(0.01, 100);
  add_divergences(comparison, 0.9);
  EXPECT_TRUE(is(judge(comparison, with_last_use(comparison, 1)), "undecided", "the last prompt"));
  add_divergences(comparison, 0.9, 7);
  EXPECT_TRUE(is(judge(comparison), "fair"));
  EXPECT_TRUE(is(judge(comparison, with_last_use(comparison, 8)), "poor", "with the last prompt"));
}

TEST(Verdict, AUseWithOneAnswerIsNotFailedByKappa) {
  Comparison comparison = classifier(60, 0);
  for (int i = 0; i < 40; ++i) add_choices(comparison, {i == 0}, {0});
  EXPECT_TRUE(is(judge(comparison, with_last_use(comparison, 40)), "fair"));
}

TEST(Verdict, TwoSwappedScoresDoNotShowABrokenUse) {
  Comparison comparison = ranker([](float x) { return x; });
  add(comparison, {0.4F}, {0.5F});
  add(comparison, {0.5F}, {0.4F});
  EXPECT_TRUE(is(judge(comparison, with_last_use(comparison, 2)), "undecided", "few examples"));
}

TEST(TotalDistance, AddsTheMeasuresInUnitsOfTheirLimitsForClose) {
  // 4 of 40 differ, each by tanh(0.05) times the margin of 0.1, and kappa is 0.8.
  const double divergence = 0.1 * std::tanh(0.05) * 0.1;
  EXPECT_NEAR(classifier(40, 4).total_distance(), divergence / 0.1 + 0.1 / 0.03 + 0.2 / 0.05, 1e-5);
  EXPECT_EQ(classifier(40, 0).total_distance(), 0);
}

TEST(TotalDistance, AConstantClassifierIsNeverNearest) {
  // The useful one is sure of itself, and so diverges far where it is wrong.
  Comparison constant(Kind::classes), useful(Kind::classes);
  for (int i = 0; i < 100; ++i) {
    const float logit = i < 10 ? 9 : -9;
    add(constant, {0, std::log(1.0F / 9)}, {0, logit});
    add(useful, {0, i >= 80 ? 2 * -logit : logit}, {0, logit});
  }
  EXPECT_GT(useful.mean(Measure::divergence), constant.mean(Measure::divergence));
  EXPECT_LT(useful.total_distance(), constant.total_distance());
  EXPECT_LT(constant.total_distance(), kInfinity);
}

TEST(TotalDistance, AConstantRankerIsNeverNearest) {
  const double constant = ranker([](float) { return 0.0F; }).total_distance();
  EXPECT_LT(ranker([](float x) { return x + 5; }).total_distance(), constant);
  EXPECT_LT(ranker([](float x) { return 30 * x; }).total_distance(), constant);
}

TEST(TotalDistance, OneAnswerIsRightWhereTheOriginalHasOne) {
  Comparison comparison(Kind::classes);
  for (int i = 0; i < 10; ++i) add_choices(comparison, {1}, {1});
  EXPECT_EQ(comparison.total_distance(), 0);
  EXPECT_TRUE(is_fair_on_average(comparison));
}

}  // namespace
}  // namespace dyt::measures::verdict_test
