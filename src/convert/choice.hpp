// The method "auto": chooses between a carrier that has been fitted, and curves.
#pragma once

#include <algorithm>
#include <functional>
#include <numeric>
#include <vector>

namespace dyt::converter {

// Rough curves are fitted on this many batches, and change no linear layer.
inline constexpr int kBatchesForRoughCurves = 2;

// All are distances from the original on held-out examples, in units of the limits for "close":
// the carrier's by each measure, and the others' in all. Those are asked for only if they could
// win, since a whole fit of curves costs as much as the carrier did.
inline bool prefers_carrier(const std::vector<double>& carrier,
                            const std::function<double()>& rough_curves,
                            const std::function<double()>& curves) {
  constexpr double clearly_better = 0.25;
  if (std::ranges::all_of(carrier, [](double distance) { return distance <= 1; })) return true;
  const double total = std::accumulate(carrier.begin(), carrier.end(), 0.0);
  return total < clearly_better * rough_curves() || total < curves();
}

}  // namespace dyt::converter
