// The rules by which a DyT stands in for a norm when the stream carries each token's scale.
// carrier.h explains them, and states the errors and the thread safety.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <vector>

#include "dyt/base.hpp"
#include "dyt/carrier.h"

namespace dyt::carrier {

using Settings = dyt_carrier_settings;
using Layer = dyt_carrier_layer;

[[nodiscard]] inline Settings choose(dyt_dtype dtype, dyt_carrier_form form = DYT_CARRIER_PLAIN) {
  Settings settings{};
  check(dyt_carrier_choose(dtype, form, &settings));
  return settings;
}

[[nodiscard]] inline std::vector<double> scales(std::span<const double> eigenvalues) {
  std::vector<double> result(eigenvalues.size());
  check(dyt_carrier_scales(std::ssize(eigenvalues), eigenvalues.data(), result.data()));
  return result;
}

[[nodiscard]] inline Settings balanced(Settings settings, std::span<const double> spreads) {
  check(dyt_carrier_balance(std::ssize(spreads), spreads.data(), &settings));
  return settings;
}

[[nodiscard]] inline Layer make_layer(const Settings& settings, double spread, double sigma) {
  Layer layer{};
  check(dyt_carrier_make_layer(&settings, spread, sigma, &layer));
  return layer;
}

[[nodiscard]] inline Layer stretched(const Settings& settings, Layer layer, double factor) {
  check(dyt_carrier_stretch(&settings, factor, &layer));
  return layer;
}

struct Hinges {
  std::array<double, DYT_CARRIER_SPARE_NEURONS> slopes, biases;
};

[[nodiscard]] inline Hinges hinges(const Layer& layer) {
  Hinges result{};
  check(dyt_carrier_hinges(&layer, result.slopes.data(), result.biases.data()));
  return result;
}

[[nodiscard]] inline std::vector<double> offsets(const Layer& layer,
                                                 std::span<const double> sigmas) {
  std::vector<double> result(sigmas.size());
  check(dyt_carrier_offsets(&layer, std::ssize(sigmas), sigmas.data(), result.data()));
  return result;
}

// signal and probe have one row for each sigma.
[[nodiscard]] inline std::vector<double> token_offsets(const Layer& layer,
                                                       std::span<const float> signal,
                                                       std::span<const float> probe,
                                                       std::span<const double> sigmas,
                                                       const Executor* executor = nullptr) {
  const std::int64_t tokens = std::ssize(sigmas);
  const std::int64_t channels = tokens > 0 ? std::ssize(signal) / tokens : 0;
  if (std::ssize(signal) != tokens * channels || probe.size() != signal.size()) {
    throw std::invalid_argument("signal and probe must have one row of equal size for each sigma");
  }
  std::vector<double> result(sigmas.size());
  check(dyt_carrier_token_offsets(&layer, tokens, channels, signal.data(), probe.data(),
                                  sigmas.data(), result.data(), executor));
  return result;
}

}  // namespace dyt::carrier
