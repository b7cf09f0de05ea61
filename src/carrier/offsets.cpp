#include <algorithm>
#include <cinttypes>
#include <cmath>

#include "common/error.hpp"
#include "dyt/carrier.h"

using namespace dyt::detail;

namespace {

// The slope is greatest at 0 and flat there, so an offset below this would control nothing.
constexpr double kLowestPoint = 0.2;
// Beyond this float32's tanh is 1.
constexpr double kHighestPoint = 9;

void check_positive(const char* name, double value) {
  if (!std::isfinite(value) || value <= 0) {
    reject("%s must be finite and above 0, but is %g", name, value);
  }
}

}  // namespace

dyt_status dyt_carrier_offsets(const dyt_carrier_layer* layer, int64_t count, const double* sigmas,
                               double* offsets) {
  return guarded([&] {
    if (layer == nullptr) reject("layer is NULL");
    check_positive("alpha", layer->alpha);
    check_positive("gain", layer->gain);
    check_positive("shift", layer->shift);
    if (count < 0) reject("count is negative, %" PRId64, count);
    if (count > 0 && (sigmas == nullptr || offsets == nullptr)) reject("sigmas or offsets is NULL");
    for (int64_t i = 0; i < count; ++i) {
      const double ratio = std::max(layer->gain * layer->alpha * sigmas[i], 1.0);
      const double point = std::clamp(std::acosh(std::sqrt(ratio)), kLowestPoint, kHighestPoint);
      offsets[i] = (point - layer->shift) / layer->alpha;
    }
  });
}
