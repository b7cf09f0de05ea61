#include "measures/statistics.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

namespace dyt::measures {
namespace {

constexpr std::size_t kDraws = 2000;
constexpr std::size_t kDrawsInATail = kDraws / 40;
constexpr double kNormalQuantile = 1.959963984540054;

// The standard library's distributions differ between its implementations.
double exponential(std::mt19937_64& random) {
  return -std::log((static_cast<double>(random() >> 11) + 0.5) * 0x1p-53);
}

double nth_smallest(std::vector<double>& values, std::size_t index) {
  std::ranges::nth_element(values, values.begin() + static_cast<std::ptrdiff_t>(index));
  return values[index];
}

// Empty if a value is not finite.
std::vector<std::int64_t> levels_of(std::span<const double> values) {
  if (!std::ranges::all_of(values, [](double x) { return std::isfinite(x); })) return {};
  std::vector<double> distinct(values.begin(), values.end());
  std::ranges::sort(distinct);
  distinct.erase(std::unique(distinct.begin(), distinct.end()), distinct.end());
  std::vector<std::int64_t> levels(values.size());
  std::ranges::transform(values, levels.begin(), [&](double x) {
    return std::ranges::lower_bound(distinct, x) - distinct.begin();
  });
  return levels;
}

// For each level, the weight below it less the weight above it. That is twice its centred rank.
std::vector<double> centred_ranks(const std::vector<std::int64_t>& levels, Weights weights) {
  std::vector<double> ranks(levels.size());
  for (std::size_t i = 0; i < levels.size(); ++i) ranks[levels[i]] += weights[i];
  const double total = sum_of(ranks);
  double below = 0;
  for (double& rank : ranks) {
    const double own = rank;
    rank = below - (total - below - own);
    below += own;
  }
  return ranks;
}

}  // namespace

Interval bootstrap(std::size_t count, const std::function<double(Weights)>& statistic) {
  return bootstrap_ends(count, [&](Weights weights) {
    const double value = statistic(weights);
    return Interval{value, value};
  });
}

Interval bootstrap_ends(std::size_t count, const std::function<Interval(Weights)>& statistics) {
  std::mt19937_64 random;
  std::vector<double> weights(count);
  std::vector<double> lows(kDraws);
  std::vector<double> highs(kDraws);
  for (std::size_t draw = 0; draw < kDraws; ++draw) {
    for (double& weight : weights) weight = exponential(random);
    const auto [low, high] = statistics(weights);
    if (!std::isfinite(low) || !std::isfinite(high)) return {};
    lows[draw] = low;
    highs[draw] = high;
  }
  return {nth_smallest(lows, kDrawsInATail), nth_smallest(highs, kDraws - 1 - kDrawsInATail)};
}

Interval binomial_interval(double hits, double count) {
  const double square = kNormalQuantile * kNormalQuantile;
  const double centre = (hits + square / 2) / (count + square);
  const double margin =
      kNormalQuantile * std::sqrt(hits * (count - hits) / count + square / 4) / (count + square);
  return {std::max(centre - margin, 0.0), std::min(centre + margin, 1.0)};
}

double sum_of(std::span<const double> values) {
  return std::accumulate(values.begin(), values.end(), 0.0);
}

double weighted_sum(std::span<const double> values, Weights weights) {
  return std::inner_product(values.begin(), values.end(), weights.begin(), 0.0);
}

RankCorrelation::RankCorrelation(std::span<const double> values, std::span<const double> reference)
    : levels_(levels_of(values)), reference_levels_(levels_of(reference)) {}

double RankCorrelation::operator()(Weights weights) const {
  if (levels_.empty() || reference_levels_.empty()) return kUndefined;
  const std::vector<double> ranks = centred_ranks(levels_, weights);
  const std::vector<double> reference_ranks = centred_ranks(reference_levels_, weights);
  double products = 0;
  double squares = 0;
  double reference_squares = 0;
  for (std::size_t i = 0; i < levels_.size(); ++i) {
    const double x = ranks[levels_[i]];
    const double y = reference_ranks[reference_levels_[i]];
    products += weights[i] * x * y;
    squares += weights[i] * x * x;
    reference_squares += weights[i] * y * y;
  }
  if (reference_squares == 0) return kUndefined;
  return squares == 0 ? 0 : products / std::sqrt(squares * reference_squares);
}

}  // namespace dyt::measures
