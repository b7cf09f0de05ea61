// The offset at which a DyT stands in for a norm, when the stream carries each token's scale.
// carrier.h explains it, and states the errors and the thread safety.
#pragma once

#include <span>
#include <vector>

#include "dyt/base.hpp"
#include "dyt/carrier.h"

namespace dyt::carrier {

using Layer = dyt_carrier_layer;

[[nodiscard]] inline std::vector<double> offsets(const Layer& layer,
                                                 std::span<const double> sigmas) {
  std::vector<double> result(sigmas.size());
  check(dyt_carrier_offsets(&layer, std::ssize(sigmas), sigmas.data(), result.data()));
  return result;
}

}  // namespace dyt::carrier
