#pragma once

#include "math/functions.hpp"

namespace dyt::DYT_TARGET {

// erf(u). Relative error: at most 5e-7 over every normal float, and 2e-15 on sampled doubles.
struct Erf : Squash {
  static constexpr bool kUsuallyShifted = true;

  template <class D, class V>
  DYT_INLINE static V value(D d, V u) {
    return odd_rational<math::ErfTable<TFromD<D>>>(d, u);
  }

  template <class D, class V>
  DYT_INLINE static V slope(D d, V u, V t) {
    // The cap acts only in saturation, where it spares slow subnormal arithmetic.
    const V bell = exp_of_negative(d, Neg(AtMost(Mul(u, u), Set(d, 40))));
    return zero_in_saturation(d, t, Mul(bell, Set(d, TFromD<D>(1.1283791670955126))));
  }
};

}  // namespace dyt::DYT_TARGET
