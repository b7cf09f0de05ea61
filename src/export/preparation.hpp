// Rewrites a float graph as the equal one that loses least to a static int8 quantiser.
#pragma once

#include <limits>

#include "export/affines.hpp"

namespace dyt::exporting {

// The front end runs the graph on the calibration data. For each output that a `watch_` function
// has added, this has its one value on each batch.
using Observations = std::map<std::string, std::vector<double>>;

struct Range {
  double low = -std::numeric_limits<double>::infinity();
  double high = std::numeric_limits<double>::infinity();
};

// The first step, which needs no data.
void simplify(Graph& graph, const Multiply& multiply);

void watch_softmaxes(Graph& graph);

// The second step, and what a quantiser should be told of it.
class Preparation {
 public:
  // For int8, the graph then holds only for inputs like the calibration data.
  Preparation(Graph& graph, const Observations& softmaxes, bool is_for_int8);

  // The values past which its readers see no difference, so that its range can end there.
  [[nodiscard]] Range limits(const Value& value) const;
  // The outputs of the softmaxes that need 16 bits.
  [[nodiscard]] const std::vector<std::string>& wide_shares() const { return wide_shares_; }

 private:
  std::map<std::string, double> lowest_scores_;
  std::vector<std::string> wide_shares_;
};

}  // namespace dyt::exporting
