// The recipes themselves. Their arguments have been checked.
#pragma once

#include "dyt/recipe.hpp"

namespace dyt::detail {

Start named_start(Recipe recipe, const Stream& stream, const Site& site);
double named_scale(Recipe recipe, const Stream& stream);

Choice automatic_choice(const Stream& stream);
Start automatic_start(const Stream& stream, const Site& site);
double automatic_scale(const Stream& stream);
double automatic_alpha_step(const Stream& stream, Role role);

// A start whose slope at 0, alpha * weight, is 1.
constexpr Start unit_slope(double alpha, const Site& site) {
  return site.weight_is_fixed ? Start{1, 1} : Start{alpha, 1 / alpha};
}

// Whether the whole stream passes through a layer in this role. Its slope then compounds with
// depth: 24 layers of slope 0.5 leave 6e-8 of the signal.
constexpr bool carries_stream(Role role) {
  return role == Role::post_norm || role == Role::embedding || role == Role::transition;
}

}  // namespace dyt::detail
