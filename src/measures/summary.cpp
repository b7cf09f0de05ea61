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
#include <set>
#include <utility>

#include "measures/comparison.hpp"

namespace dyt::measures {
namespace {

// Where errors have no bound, the imagined one is this many times the largest seen. The tests
// check that this covers the mean of log-normal errors.
constexpr double kBeyondTheWorst = 3;

double sum_of(std::span<const double> values) {
  return std::accumulate(values.begin(), values.end(), 0.0);
}

// The imagined example's weight comes last, and is kept.
std::vector<double> within(Subset subset, Weights weights) {
  std::vector<double> kept(weights.begin(), weights.end());
  for (std::size_t i = 0; i < subset.size(); ++i) kept.at(i) *= subset[i];
  return kept;
}

// An overflow is as far as can be.
double distance_or_infinity(Measure measure, double value) {
  return std::isnan(value) ? kNoLimit : distance(measure, value);
}

// Of the examples that count, the worst last.
std::vector<double> sorted_distances(const Comparison& comparison, Measure measure) {
  const std::vector<double> values = comparison.values(measure);
  std::vector<double> distances;
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (comparison.totals(measure).counts[i] > 0) {
      distances.push_back(distance_or_infinity(measure, values[i]));
    }
  }
  std::ranges::sort(distances);
  return distances;
}

}  // namespace

bool Comparison::has(Measure measure) const {
  if (measure == Measure::kappa) return kind_ == Kind::classes && !choices_.empty();
  if (measure == Measure::rank_correlation) return !original_scores_.empty();
  return totals_.contains(measure);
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

std::int64_t Comparison::varied_examples() const {
  std::map<std::set<double>, std::int64_t> counts;
  for (const double score : original_scores_) ++counts[{std::isnan(score) ? 0 : score}];
  if (kind_ != Kind::score) {
    for (const Answers& each : answers_) ++counts[{each.original.begin(), each.original.end()}];
  }
  std::int64_t commonest = 0;
  for (const auto& entry : counts) commonest = std::max(commonest, entry.second);
  return examples() - commonest;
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
  for (const auto& [ours, theirs] : choices_) {
    for (std::size_t i = 0; i < ours.size(); ++i) {
      classes = std::max({classes, ours[i] + 1, theirs[i] + 1});
    }
  }
  return [this, classes](Weights weights, double imagined) {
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
    const double share = (differing + weights.back() * imagined) / (total + weights.back());
    return by_chance > 0 ? share / by_chance : kUndefined;
  };
}

double Comparison::mean(Measure measure, Subset subset) const {
  std::vector<double> weights(examples() + 1, 1);
  weights.back() = 0;
  return distance(measure, statistic(measure)(within(subset, weights), 0));
}

double Comparison::worst(Measure measure) const {
  const std::vector<double> distances = sorted_distances(*this, measure);
  return distances.empty() ? kUndefined : distance(measure, distances.back());
}

Interval Comparison::interval(Measure measure, Subset subset) const {
  if ((subset.empty() ? static_cast<double>(examples()) : sum_of(subset)) < 2) return {};
  const Statistic of = statistic(measure);
  const auto with = [&](double imagined, double its_weight = 1) {
    return bootstrap(examples() + 1, [&](Weights drawn) {
      std::vector<double> weights = within(subset, drawn);
      weights.back() *= its_weight;
      return of(weights, imagined);
    });
  };
  const Scale scale = about(measure).scale;
  if (scale == Scale::plain) return with(0, 0);
  const double bad =
      scale == Scale::share ? 1 : kBeyondTheWorst * distance(measure, worst(measure));
  const double least = with(0).low;
  const double most = with(bad).high;
  if (scale == Scale::error) return {least, most};
  return {std::max(1 - most, -1.0), 1 - least};
}

Summary Comparison::summary(Measure measure) const {
  const std::vector<double> distances = sorted_distances(*this, measure);
  const double median = distances.empty() ? kUndefined : distances[(distances.size() - 1) / 2];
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

double Comparison::total_distance() const {
  if (overflowed_) return kNoLimit;
  double total = 0;
  for (const Limits& each : limits()) {
    if (about(each.measure).needs_variety && varied_examples() == 0) continue;
    const double found = distance(each.measure, mean(each.measure));
    total += std::isnan(found) ? 0 : found / each.close;
  }
  return total;
}

}  // namespace dyt::measures
