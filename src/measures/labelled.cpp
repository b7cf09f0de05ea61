#include "measures/labelled.hpp"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <vector>

namespace dyt::measures {
namespace {

// If the models differ on fewer examples, chance alone can put them all on one side: 2^-5 > 2.5%.
constexpr std::int64_t kFewestForADifference = 6;

void check_columns(Column first, Column second) {
  if (first.size() != second.size()) {
    throw std::invalid_argument("the columns must have one number for each example");
  }
}

// make_statistic(column) gives a function of the weights.
template <class Make>
Paired paired(Column original, Column converted, Column shared, const Make& make_statistic) {
  check_columns(original, converted);
  check_columns(original, shared);
  const auto estimate = [&](const auto& statistic) -> Estimate {
    const double value = statistic(std::vector<double>(shared.size(), 1));
    if (shared.size() < kFewestForAnInterval) return {value, {}};
    return {value, bootstrap(shared.size(), statistic)};
  };
  const auto theirs = make_statistic(original);
  const auto ours = make_statistic(converted);
  Estimate difference = estimate([&](Weights weights) { return ours(weights) - theirs(weights); });
  std::int64_t differing = 0;
  for (std::size_t i = 0; i < original.size(); ++i)
    differing += original[i] == converted[i] ? 0 : 1;
  if (auto& [low, high] = difference.interval; differing < kFewestForADifference) {
    low = std::min(low, 0.0);  // NaN stays NaN
    high = std::max(high, 0.0);
  }
  return {estimate(theirs), estimate(ours), difference};
}

double rate(Column amounts, Column counts, Weights weights) {
  return weighted_sum(amounts, weights) / weighted_sum(counts, weights);
}

}  // namespace

Paired paired_rate(Column original, Column converted, Column counts) {
  return paired(original, converted, counts, [=](Column amounts) {
    return [=](Weights weights) { return rate(amounts, counts, weights); };
  });
}

Paired paired_perplexity(Column original, Column converted, Column counts) {
  return paired(original, converted, counts, [=](Column losses) {
    return [=](Weights weights) { return std::exp(rate(losses, counts, weights)); };
  });
}

// The plain bootstrap sees no doubt where all examples are alike.
Paired paired_accuracy(Column original, Column converted) {
  check_columns(original, converted);
  const auto count = static_cast<double>(original.size());
  const auto accuracy = [&](Column hits) -> Estimate {
    const double right = sum_of(hits);
    return {right / count, binomial_interval(right, count)};
  };
  Paired found{accuracy(original), accuracy(converted), {}};
  found.difference.value = found.converted.value - found.original.value;
  if (original.size() < kFewestForAnInterval) return found;
  // As in summary.cpp, each end has an imagined example, which only one of the models gets right.
  found.difference.interval = bootstrap_ends(original.size() + 1, [&](Weights weights) {
    const double gain = weighted_sum(converted, weights) - weighted_sum(original, weights);
    const double total = sum_of(weights);
    return Interval{(gain - weights.back()) / total, (gain + weights.back()) / total};
  });
  return found;
}

Paired paired_rank_correlation(Column original, Column converted, Column labels) {
  return paired(original, converted, labels,
                [=](Column scores) { return RankCorrelation(scores, labels); });
}

}  // namespace dyt::measures
