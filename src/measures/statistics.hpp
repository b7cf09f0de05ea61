// 95% intervals by the Bayesian bootstrap (Rubin, 1981): each example gets a random weight, and the
// statistic is computed again.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <span>
#include <vector>

namespace dyt::measures {

inline constexpr double kUndefined = std::numeric_limits<double>::quiet_NaN();

struct Interval {
  double low = kUndefined;
  double high = kUndefined;
};

using Weights = std::span<const double>;

// The weights are the same at every call with the same count, so intervals repeat, and two
// statistics of the same examples are paired. Undefined if the statistic ever is not finite.
Interval bootstrap(std::size_t count, const std::function<double(Weights)>& statistic);

// The same with a statistic for each end.
Interval bootstrap_ends(std::size_t count, const std::function<Interval(Weights)>& statistics);

// Wilson's interval of a share.
Interval binomial_interval(double hits, double count);

double sum_of(std::span<const double> values);
double weighted_sum(std::span<const double> values, Weights weights);

// Spearman's correlation of two columns, in which ties share their mean rank.
class RankCorrelation {
 public:
  RankCorrelation(std::span<const double> values, std::span<const double> reference);

  // 0 if all values are equal. Undefined if all of the reference are, or any number is not finite.
  double operator()(Weights weights) const;

 private:
  std::vector<std::int64_t> levels_;  // each value's place among the distinct ones
  std::vector<std::int64_t> reference_levels_;
};

}  // namespace dyt::measures
