#include "measures/labelled.hpp"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <vector>

namespace dyt::measures {
namespace {

// If none of n examples differs, 3 / n is the 95% bound on the share that do.
constexpr double kRuleOfThree = 3;

// make_statistic(column) gives a function of the weights.
template <class Make>
Paired paired(Column original, Column converted, Column shared, const Make& make_statistic) {
  if (converted.size() != original.size() || shared.size() != original.size()) {
    throw std::invalid_argument("the columns must have one number for each example");
  }
  const auto estimate = [&](const auto& statistic) -> Estimate {
    const double value = statistic(std::vector<double>(shared.size(), 1));
    if (shared.size() < kFewestForAnInterval) return {value, {}};
    return {value, bootstrap(shared.size(), statistic)};
  };
  const auto theirs = make_statistic(original);
  const auto ours = make_statistic(converted);
  return {estimate(theirs), estimate(ours),
          estimate([&](Weights weights) { return ours(weights) - theirs(weights); })};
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

Paired paired_accuracy(Column original, Column converted) {
  const std::vector<double> ones(original.size(), 1);
  const auto count = static_cast<double>(ones.size());
  Paired found = paired_rate(original, converted, ones);
  // The bootstrap sees no doubt where all examples are alike.
  found.original.interval = binomial_interval(weighted_sum(original, ones), count);
  found.converted.interval = binomial_interval(weighted_sum(converted, ones), count);
  if (std::ranges::equal(original, converted) && ones.size() >= kFewestForAnInterval) {
    found.difference.interval = {-kRuleOfThree / count, kRuleOfThree / count};
  }
  return found;
}

Paired paired_rank_correlation(Column original, Column converted, Column labels) {
  return paired(original, converted, labels,
                [=](Column scores) { return RankCorrelation(scores, labels); });
}

}  // namespace dyt::measures
