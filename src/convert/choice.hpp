// Chooses among the conversions of a model: a carrier, two fits of curves, and the plain swap,
// which is alpha 0.5 with the norm's weight and bias.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <vector>

namespace dyt::converter {

// Rough curves are fitted on this many batches, and change no linear layer.
inline constexpr int kBatchesForRoughCurves = 2;

// From the original on held-out examples, by each measure, in units of its limit for "close".
using Distances = std::vector<double>;

inline double total_distance(const Distances& distances) {
  return std::accumulate(distances.begin(), distances.end(), 0.0);
}

// By every measure: a model whose output has vanished can still have the better cosine.
inline bool beats(const Distances& first, const Distances& second) {
  const auto ends = std::ranges::mismatch(first, second, std::less_equal<>());
  return total_distance(first) < total_distance(second) &&
         (ends.in1 == first.end() || ends.in2 == second.end());
}

// Whether a second fit of curves is worth its time.
inline bool is_in_doubt(const Distances& fit, const Distances& swap) {
  constexpr double clearly_better = 0.5;
  const double limit = clearly_better * total_distance(swap);
  const bool is_clear = std::isfinite(limit) && total_distance(fit) <= limit;
  return !is_clear;
}

// The first fit is the better start for distillation, so the second has to win by a margin.
inline bool prefers_second(const Distances& first, const Distances& second, const Distances& swap) {
  constexpr double margin = 0.9;
  return total_distance(second) < margin * total_distance(first) ||
         (beats(swap, first) && !beats(swap, second));
}

// The method "auto". The total distances of curves are asked for only if they could win, since a
// whole fit of curves costs as much as the carrier did.
inline bool prefers_carrier(const Distances& carrier, const std::function<double()>& rough_curves,
                            const std::function<double()>& curves) {
  constexpr double clearly_better = 0.25;
  if (std::ranges::all_of(carrier, [](double distance) { return distance <= 1; })) return true;
  const double total = total_distance(carrier);
  return total < clearly_better * rough_curves() || total < curves();
}

}  // namespace dyt::converter
