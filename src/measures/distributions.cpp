// A language model has tens of thousands of logits a token, so this is written on vectors.
#include "measures/distributions.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "math/functions.hpp"

namespace dyt::measures {
namespace {

using Tag = ScalableTag<float>;
constexpr std::size_t kWidth = kLanes<float>;
constexpr float kRuledOut = -std::numeric_limits<float>::infinity();
// A class this far below the largest adds nothing, and its exponential would be a slow subnormal.
constexpr float kNegligible = -80;
// Sums in float are moved to double this often.
constexpr std::size_t kBlock = 256;

DYT_INLINE Floats load_padded(std::span<const float> row, std::size_t at) {
  if (at + kWidth <= row.size()) return LoadU(Tag(), &row[at]);
  std::array<float, kWidth> tail{};
  tail.fill(kRuledOut);
  std::ranges::copy(row.subspan(at), tail.begin());
  return LoadU(Tag(), tail.data());
}

// The search goes one logit at a time, so it starts at the block that has the largest.
std::int64_t first_largest(std::span<const float> row) {
  float largest = kRuledOut;
  std::size_t its_block = 0;
  for (std::size_t start = 0; start < row.size(); start += kBlock) {
    const std::size_t stop = std::min(start + kBlock, row.size());
    Floats lanes = Set(Tag(), kRuledOut);
    for (std::size_t at = start; at < stop; at += kWidth) lanes = Max(load_padded(row, at), lanes);
    for (std::size_t lane = 0; lane < kWidth; ++lane) {
      if (lanes[lane] > largest) {
        largest = lanes[lane];
        its_block = start;
      }
    }
  }
  const auto found = std::ranges::find(row.subspan(its_block), largest);
  return (found - row.begin()) % std::ssize(row);  // 0 if all are NaN
}

}  // namespace

Distributions compare_logits(std::span<const float> converted, std::span<const float> original) {
  const Tag d;
  const std::int64_t our_choice = first_largest(converted);
  const std::int64_t their_choice = first_largest(original);
  const Floats our_top = Set(d, converted[our_choice]);
  const Floats their_top = Set(d, original[their_choice]);
  const Floats floor = Set(d, kNegligible);

  double our_sum = 0;
  double their_sum = 0;
  double weighted_gap = 0;
  for (std::size_t start = 0; start < original.size(); start += kBlock) {
    Floats ours = Zero(d);
    Floats theirs = Zero(d);
    Floats gaps = Zero(d);
    for (std::size_t at = start; at < std::min(start + kBlock, original.size()); at += kWidth) {
      const Floats q = Sub(load_padded(converted, at), our_top);
      const Floats p = Sub(load_padded(original, at), their_top);
      const Floats weight = exp_of_negative(d, AtLeast(p, floor));
      ours = Add(ours, exp_of_negative(d, AtLeast(q, floor)));
      theirs = Add(theirs, weight);
      gaps = Add(gaps, IfThenZeroElse(Lt(p, floor), Mul(weight, Sub(p, q))));
    }
    our_sum += Total(d, ours);
    their_sum += Total(d, theirs);
    weighted_gap += Total(d, gaps);
  }
  const double divergence = weighted_gap / their_sum + std::log(our_sum / their_sum);
  return {{our_choice, converted[our_choice] + std::log(our_sum)},
          {their_choice, original[their_choice] + std::log(their_sum)},
          divergence < 0 ? 0 : divergence};
}

}  // namespace dyt::measures
