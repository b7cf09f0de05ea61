// Statistics of a DyT's input, for watching a training run. activity.h states the errors
// and the thread safety.
#pragma once

#include <cstdint>

#include "dyt/activity.h"
#include "dyt/base.hpp"

namespace dyt {

class Activity {
 public:
  // Throws std::invalid_argument, and counts nothing, if x does not fit the shape.
  void add(const Shape& shape, Input x, double alpha, double shift = 0) {
    check(dyt_activity_add(&totals_, shape, x.view(shape, "x"), alpha, shift));
  }

  [[nodiscard]] std::int64_t count() const { return totals_.count; }
  [[nodiscard]] std::int64_t non_finite() const { return totals_.non_finite; }
  [[nodiscard]] double mean() const { return totals_.mean; }
  [[nodiscard]] double standard_deviation() const { return dyt_activity_std(&totals_); }
  [[nodiscard]] double saturated_share() const { return dyt_activity_saturated_share(&totals_); }

 private:
  dyt_activity totals_{};
};

}  // namespace dyt
