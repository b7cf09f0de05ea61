// Sums up the examples of a Comparison.
//
// A bootstrap knows only the examples that it saw. It is sure of a model that got 20 of 20 right,
// and misses the rare large errors that make up much of a mean divergence. So each end of an
// interval is drawn with one more, imagined, example (Gaffke, 2005): a perfect one for the good
// end, and a bad one for the bad end. For a share of right answers, that gives the exact interval
// of Clopper and Pearson.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "measures/comparison.hpp"

namespace dyt::measures {
namespace {

// Where errors have no bound, the imagined one is this many times as far above their mean as the
// largest seen. For log-normal errors with a sigma of 1.5, the upper end then covers the true mean
// 98% of the time with 30 examples, and 99% with 128. Student's covers 79% and 86%.
constexpr double kBeyondTheWorst = 3;

// A model with one answer can have smaller errors than a useful one, so this is added to them.
constexpr double kForOneAnswer = 1e6;
// If the original's other answers are fewer, a good model may miss them all by chance.
constexpr std::int64_t kFewestOtherAnswers = 3;

// An overflow is as far as can be.
double distance_or_infinity(Measure measure, double value) {
  return std::isnan(value) ? kNoLimit : distance(measure, value);
}

}  // namespace

bool Comparison::has(Measure measure) const {
  if (measure == Measure::kappa) return kind_ == Kind::classes && !choices_.empty();
  if (measure == Measure::rank_correlation) return !original_scores_.empty();
  return totals_.contains(measure);
}

// 1 for each example of the subset that counts, and 0 for the others.
std::vector<double> Comparison::weights_of(Subset subset) const {
  if (!subset.empty() && std::ssize(subset) != examples()) {
    throw std::invalid_argument("a subset must have one number for each example");
  }
  std::vector<double> weights(is_counted_.begin(), is_counted_.end());
  for (std::size_t i = 0; i < subset.size(); ++i) weights[i] *= subset[i];
  return weights;
}

// Of the examples that count, the worst last.
std::vector<double> Comparison::sorted_distances(Measure measure, Subset subset) const {
  const std::vector<double> weights = weights_of(subset);
  const std::vector<double> found = values(measure);
  std::vector<double> distances;
  for (std::size_t i = 0; i < found.size(); ++i) {
    if (weights[i] > 0 && totals(measure).counts[i] > 0) {
      distances.push_back(distance_or_infinity(measure, found[i]));
    }
  }
  std::ranges::sort(distances);
  return distances;
}

std::vector<Limits> Comparison::limits() const {
  std::vector<Limits> found;
  for (const Limits& each : limits_of(kind_)) {
    if (has(each.measure)) found.push_back(each);
  }
  return found;
}

std::vector<Measure> Comparison::measures() const {
  std::vector<Measure> found;
  for (const Limits& each : limits()) found.push_back(each.measure);
  for (const auto& entry : totals_) {
    if (std::ranges::count(found, entry.first) == 0) found.push_back(entry.first);
  }
  return found;
}

std::int64_t Comparison::counted_examples(Subset subset) const {
  return std::ranges::count_if(weights_of(subset), [](double weight) { return weight > 0; });
}

std::int64_t Comparison::varied_examples(Subset subset) const {
  return varied_answers(true, subset);
}

std::int64_t Comparison::varied_answers(bool of_original, Subset subset) const {
  const std::vector<double> weights = weights_of(subset);
  std::map<std::vector<double>, std::int64_t> times;
  std::int64_t commonest = 0;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    if (!(weights[i] > 0)) continue;
    const auto& numbers = of_original ? answers_[i].original : answers_[i].converted;
    std::vector<double> answer(numbers.begin(), numbers.end());
    if (kind_ == Kind::score) {
      const double score = (of_original ? original_scores_ : converted_scores_)[i];
      answer = {std::isnan(score) ? 0 : score};
    } else if (kind_ == Kind::classes) {
      // One class for every word is the same answer, however many words there are.
      answer.erase(std::unique(answer.begin(), answer.end()), answer.end());
    }
    commonest = std::max(commonest, ++times[answer]);
  }
  return counted_examples(subset) - commonest;
}

std::vector<double> Comparison::values(Measure measure) const {
  if (!totals_.contains(measure)) return {};
  const auto& [amounts, counts] = totals(measure);
  const double mean_square = original_squares_ / sum_of(counts);
  std::vector<double> found(amounts.size(), distance(measure, 0));
  for (std::size_t i = 0; i < found.size(); ++i) {
    if (counts[i] == 0) continue;
    found[i] = amounts[i] / counts[i];
    if (measure == Measure::relative_error && found[i] != 0) {
      found[i] = std::sqrt(found[i] / mean_square);
    }
  }
  return found;
}

Comparison::Statistic Comparison::statistic(Measure measure) const {
  if (measure == Measure::kappa) return kappa_statistic();
  if (measure == Measure::rank_correlation) {
    return [correlation = RankCorrelation(converted_scores_, original_scores_)](
               Weights weights, double) { return 1 - correlation(weights); };
  }
  const std::vector<double>& counts = totals(measure).counts;
  std::vector<double> distances = values(measure);
  for (std::size_t i = 0; i < counts.size(); ++i) {
    distances[i] = counts[i] * distance(measure, distances[i]);
  }
  // The imagined example is as large as a usual one of those that count.
  const auto counted = std::ranges::count_if(counts, [](double count) { return count > 0; });
  const double usual = sum_of(counts) / static_cast<double>(counted);
  return [&counts, distances = std::move(distances), usual](Weights weights, double imagined) {
    const double extra = weights.back() * usual;
    return (weighted_sum(distances, weights) + extra * imagined) /
           (weighted_sum(counts, weights) + extra);
  };
}

// 1 - kappa is the share of choices that differ, over the share that would by chance.
Comparison::Statistic Comparison::kappa_statistic() const {
  std::int64_t classes = 0;
  double tokens = 0;
  for (const auto& [ours, theirs] : choices_) {
    tokens += static_cast<double>(ours.size());
    for (std::size_t i = 0; i < ours.size(); ++i) {
      classes = std::max({classes, ours[i] + 1, theirs[i] + 1});
    }
  }
  const double usual = tokens / static_cast<double>(counted_examples());
  return [this, classes, usual](Weights weights, double imagined) {
    std::vector<double> our_counts(classes);
    std::vector<double> their_counts(classes);
    double differing = 0;
    for (std::size_t example = 0; example < choices_.size(); ++example) {
      const auto& [ours, theirs] = choices_[example];
      for (std::size_t i = 0; i < ours.size(); ++i) {
        our_counts[ours[i]] += weights[example];
        their_counts[theirs[i]] += weights[example];
        differing += ours[i] == theirs[i] ? 0 : weights[example];
      }
    }
    const double total = sum_of(their_counts);
    const double by_chance = 1 - weighted_sum(our_counts, their_counts) / (total * total);
    const double extra = weights.back() * usual;
    const double share = (differing + extra * imagined) / (total + extra);
    return by_chance > 0 ? share / by_chance : kUndefined;
  };
}

double Comparison::mean(Measure measure, Subset subset) const {
  std::vector<double> weights = weights_of(subset);
  weights.push_back(0);
  return distance(measure, statistic(measure)(weights, 0));
}

double Comparison::worst(Measure measure, Subset subset) const {
  const std::vector<double> distances = sorted_distances(measure, subset);
  return distances.empty() ? kUndefined : distance(measure, distances.back());
}

Interval Comparison::interval(Measure measure, Subset subset) const {
  const double usual = distance(measure, mean(measure, subset));
  if (counted_examples(subset) < 2 || !std::isfinite(usual)) return {};
  const Scale scale = about(measure).scale;
  const double farthest = distance(measure, worst(measure, subset));
  const double bad = scale == Scale::share ? 1 : usual + kBeyondTheWorst * (farthest - usual);

  const Statistic of = statistic(measure);
  std::vector<double> kept = weights_of(subset);
  kept.push_back(scale == Scale::plain ? 0 : 1);  // the imagined example
  std::vector<double> weights(kept.size());
  const auto [least, most] = bootstrap_ends(kept.size(), [&](Weights drawn) {
    std::ranges::transform(drawn, kept, weights.begin(), std::multiplies());
    return Interval{of(weights, 0), of(weights, bad)};
  });
  if (scale == Scale::error || scale == Scale::plain) return {least, most};
  return {std::max(1 - most, -1.0), 1 - least};
}

Summary Comparison::summary(Measure measure) const {
  const std::vector<double> distances = sorted_distances(measure);
  const std::size_t size = distances.size();
  const double median =
      size == 0 ? kUndefined : (distances[(size - 1) / 2] + distances[size / 2]) / 2;
  return {mean(measure), interval(measure), distance(measure, median), worst(measure)};
}

std::vector<std::int64_t> Comparison::worst_first() const {
  std::vector<double> harms(examples());
  for (const Limits& each : limits()) {
    const std::vector<double> found = values(each.measure);
    for (std::size_t i = 0; i < found.size(); ++i) {
      harms[i] += distance_or_infinity(each.measure, found[i]) / each.close;
    }
  }
  std::vector<std::int64_t> order(harms.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](std::int64_t i) { return harms[i]; });
  return order;
}

std::vector<double> Comparison::distances() const {
  const std::int64_t varied = varied_examples();
  const bool has_one_answer = varied >= kFewestOtherAnswers && varied_answers(false, {}) == 0;
  std::vector<double> found;
  for (const Limits& each : limits()) {
    double far = distance(each.measure, mean(each.measure));
    if (each.measure == Measure::relative_error) {
      // The root mean square, in which a few examples that are far off count for more.
      far = std::sqrt(sum_of(totals(each.measure).amounts) / original_squares_);
    }
    if (std::isnan(far) || (about(each.measure).needs_variety && varied == 0)) far = 0;
    found.push_back(overflowed_ ? kNoLimit
                                : far / each.close + (has_one_answer ? kForOneAnswer : 0));
  }
  return found;
}

double Comparison::total_distance() const { return sum_of(distances()); }

}  // namespace dyt::measures
