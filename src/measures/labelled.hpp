// Scores an original and its conversion against labels, on the same examples.
#pragma once

#include <span>

#include "measures/statistics.hpp"

namespace dyt::measures {

// With fewer, weighting the examples says too little of those that were not seen.
inline constexpr std::size_t kFewestForAnInterval = 10;

struct Estimate {
  double value = kUndefined;
  Interval interval;
};

struct Paired {
  Estimate original;
  Estimate converted;
  Estimate difference;
};

// Each column has one number an example. Columns of other sizes throw std::invalid_argument.
using Column = std::span<const double>;

// From each example's errors, or right tokens, and how many it could have had.
Paired paired_rate(Column original, Column converted, Column counts);

// From each example's summed loss in nats, and its number of tokens.
Paired paired_perplexity(Column original, Column converted, Column counts);

// From a 1 for each right answer, and a 0 for each wrong one.
Paired paired_accuracy(Column original, Column converted);

Paired paired_rank_correlation(Column original, Column converted, Column labels);

}  // namespace dyt::measures
