// Checks on the arguments of carrier.h. Each one calls `reject` on a fault.
#pragma once

#include <cinttypes>
#include <cmath>

#include "common/error.hpp"
#include "dyt/carrier.h"

namespace dyt::detail {

inline void check_present(const char* name, const void* pointer) {
  if (pointer == nullptr) reject("%s is NULL", name);
}

inline void check_array(const char* name, const void* data, std::int64_t count) {
  if (count < 0) reject("%s has a negative size, %" PRId64, name, count);
  if (count > 0) check_present(name, data);
}

inline void check_positive(const char* name, double value) {
  if (!std::isfinite(value) || value <= 0) {
    reject("%s must be finite and above 0, but is %g", name, value);
  }
}

inline void check_layer(const dyt_carrier_layer* layer) {
  check_present("layer", layer);
  check_positive("alpha", layer->alpha);
  check_positive("gain", layer->gain);
  check_positive("shift", layer->shift);
}

}  // namespace dyt::detail
