#include "measures/verdict.hpp"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <sstream>
#include <utility>

namespace dyt::measures {
namespace {

using Reason = std::optional<std::string>;

constexpr std::int64_t kFewestExamples = 30;
constexpr std::int64_t kFewestVaried = 10;

// A deciding measure, in distances from its best value.
struct Standing {
  Limits limits;
  double mean;
  double at_best;
  double at_worst;
};

std::string figure(Measure measure, double from_best) {
  std::ostringstream text;
  text << std::setprecision(3) << distance(measure, from_best);
  return text.str();
}

std::string the(Measure measure) { return "the " + std::string(about(measure).title); }

std::string is_past_fair(const Standing& standing) {
  const Measure measure = standing.limits.measure;
  return the(measure) + " is " + figure(measure, standing.mean) + ", and the limit for fair is " +
         figure(measure, standing.limits.fair);
}

std::vector<Limits> meaningful_limits(const Comparison& comparison, std::int64_t fewest_varied) {
  std::vector<Limits> found = comparison.limits();
  if (comparison.varied_examples() < fewest_varied) {
    std::erase_if(found, [](const Limits& each) { return about(each.measure).needs_variety; });
  }
  return found;
}

std::vector<Standing> standings_of(const Comparison& comparison, Subset subset = {}) {
  std::vector<Standing> found;
  const std::int64_t varied = comparison.varied_examples(subset);
  for (const Limits& limits : meaningful_limits(comparison, kFewestVaried)) {
    const Measure measure = limits.measure;
    // These set examples against each other, so the subset must itself have varied answers.
    const bool is_relative = measure == Measure::kappa || measure == Measure::rank_correlation;
    if (is_relative && varied == 0) continue;
    const Interval ends =
        is_relative && varied < kFewestVaried ? Interval{} : comparison.interval(measure, subset);
    const double low = distance(measure, ends.low);
    const double high = distance(measure, ends.high);
    const double mean = distance(measure, comparison.mean(measure, subset));
    if (std::isfinite(low) && std::isfinite(high)) {
      found.push_back({limits, mean, std::min(low, high), std::max(low, high)});
    } else {
      found.push_back({limits, mean, 0, kNoLimit});
    }
  }
  return found;
}

// `share` is the part of the limit that is allowed.
Reason runs_away(const StressTest& test, double share) {
  for (const Limits& limits : test.comparison->limits()) {
    const double worst = distance(limits.measure, test.comparison->worst(limits.measure));
    if (worst > share * limits.runaway) {
      return "on " + test.name + ", " + the(limits.measure) + " reaches " +
             figure(limits.measure, worst);
    }
  }
  return {};
}

Reason breaks_down(const std::vector<StressTest>& tests) {
  for (const StressTest& test : tests) {
    if (test.comparison->overflowed()) return "it gives NaN or infinity on " + test.name;
    if (Reason reason = runs_away(test, 1); reason && test.is_ordinary) return reason;
  }
  return {};
}

// `which` is the mean, or an end of the interval.
const Standing* first_past_fair(const std::vector<Standing>& all, double Standing::*which) {
  const auto found =
      std::ranges::find_if(all, [&](const auto& each) { return each.*which > each.limits.fair; });
  return found == all.end() ? nullptr : &*found;
}

Reason too_little_evidence(const Comparison& comparison, const Evidence& evidence) {
  if (evidence.doubt) return evidence.doubt;
  const std::int64_t examples = comparison.counted_examples();
  if (examples >= kFewestExamples) return {};
  return "a verdict needs " + std::to_string(kFewestExamples) + " held-out examples, and it has " +
         std::to_string(examples);
}

Reason not_close(const Comparison& comparison, const std::vector<Standing>& standings,
                 const Evidence& evidence) {
  for (const auto& [limits, mean, at_best, at_worst] : standings) {
    const Measure measure = limits.measure;
    if (at_worst > limits.close) {
      return the(measure) + " may be " + figure(measure, at_worst) +
             ", and the limit for close is " + figure(measure, limits.close);
    }
    if (const double worst = distance(measure, comparison.worst(measure)); worst > limits.outlier) {
      return "on its worst example, " + the(measure) + " is " + figure(measure, worst);
    }
  }
  for (const StressTest& test : evidence.stress_tests) {
    if (Reason reason = runs_away(test, 0.5)) return reason;
  }
  return {};
}

}  // namespace

Finding judge(const Comparison& comparison, const Evidence& evidence) {
  std::vector<StressTest> tests{{"a held-out example", &comparison}};
  tests.insert(tests.end(), evidence.stress_tests.begin(), evidence.stress_tests.end());
  if (const Reason reason = breaks_down(tests)) return {Verdict::poor, *reason};

  const std::vector<Standing> standings = standings_of(comparison);
  if (const Standing* failed = first_past_fair(standings, &Standing::at_best)) {
    return {Verdict::poor, is_past_fair(*failed)};
  }
  // A good mean over all uses can hide one that is broken.
  Reason doubtful_use;
  for (const Use& use : evidence.uses) {
    const std::vector<Standing> of_use = standings_of(comparison, use.subset);
    if (const Standing* failed = first_past_fair(of_use, &Standing::at_best)) {
      return {Verdict::poor, "with " + use.name + ", " + is_past_fair(*failed)};
    }
    if (const Standing* failed = first_past_fair(of_use, &Standing::mean)) {
      doubtful_use = "on the few examples with " + use.name + ", " + is_past_fair(*failed);
    }
  }

  if (const Reason reason = too_little_evidence(comparison, evidence)) {
    return {Verdict::undecided, *reason};
  }
  if (const Standing* failed = first_past_fair(standings, &Standing::mean)) {
    return {Verdict::undecided,
            is_past_fair(*failed) + ", so the model is more likely poor than fair"};
  }
  if (standings.size() < comparison.limits().size()) {
    return {Verdict::undecided, "the original gives the same answer to almost every example"};
  }
  if (standings.front().limits.measure != limits_of(comparison.kind()).front().measure) {
    return {Verdict::undecided, "the task's own measure was not taken"};
  }
  if (const Standing* unsure = first_past_fair(standings, &Standing::at_worst)) {
    const Measure measure = unsure->limits.measure;
    return {Verdict::undecided, "the 95% interval of " + the(measure) +
                                    " crosses the limit for fair, which is " +
                                    figure(measure, unsure->limits.fair)};
  }
  if (doubtful_use) return {Verdict::undecided, *doubtful_use};
  if (const Reason reason = not_close(comparison, standings, evidence)) {
    return {Verdict::fair, *reason};
  }
  return {Verdict::close, "every measure is within its limit for close"};
}

std::optional<Limits> runaway_limits(const Comparison& comparison) {
  for (const Limits& each : comparison.limits()) {
    if (each.runaway < kNoLimit) return each;
  }
  return {};
}

bool is_fair_on_average(const Comparison& comparison) {
  return !comparison.overflowed() && comparison.counted_examples() > 0 &&
         std::ranges::all_of(meaningful_limits(comparison, 1), [&](const Limits& each) {
           return distance(each.measure, comparison.mean(each.measure)) <= each.fair;
         });
}

}  // namespace dyt::measures
