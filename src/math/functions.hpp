// Building blocks of the squashes. D is a tag that names the lane type, and V its vector.
#pragma once

#include <cstddef>

#include "math/coefficients.hpp"
#include "math/primitives.hpp"

namespace dyt::DYT_TARGET {

template <class D>
inline constexpr bool kIsDouble = sizeof(TFromD<D>) == 8;

// A squash derives from this, and defines value(d, u) and slope(d, u, value).
struct Squash {
  // The kernel folds this into alpha, and passes u already multiplied by it.
  static constexpr double kGain = 1;
  // Whether its layers normally have a shift. The CPU then builds no kernels for those without.
  static constexpr bool kUsuallyShifted = false;
  // A cheaper squash to use where the result is rounded to bfloat16.
  using Coarse = void;
  // A quicker squash for floats, of the same accuracy.
  using Stepped = void;
};

// NaN stays NaN.
template <class D, class V>
DYT_INLINE V clip(D d, V v, TFromD<D> limit) {
  return AtLeast(AtMost(v, Set(d, limit)), Set(d, -limit));
}

// Horner's rule from `sum`, over the coefficients from Index on. They are a template argument, and
// so read by the compiler: a GPU cannot reach the host's tables.
template <const auto& kCoefficients, std::size_t Index, class D, class V>
DYT_INLINE V horner(D d, V sum, V x) {
  if constexpr (Index == sizeof kCoefficients / sizeof kCoefficients[0]) {
    return sum;
  } else {
    constexpr TFromD<D> kNext = kCoefficients[Index];
    return horner<kCoefficients, Index + 1>(d, MulAdd(sum, x, Set(d, kNext)), x);
  }
}

template <const auto& kCoefficients, class D, class V>
DYT_INLINE V polynomial(D d, V x) {
  constexpr TFromD<D> kLeading = kCoefficients[0];
  return horner<kCoefficients, 1>(d, Set(d, kLeading), x);
}

// u * P(u^2) / Q(u^2), which is exactly odd. Only the square is capped, so past the limit the
// quotient grows in line with u and the clip makes it exactly +-1.
template <class Table, class D, class V>
DYT_INLINE V odd_rational(D d, V u) {
  const V square = AtMost(Mul(u, u), Set(d, Table::limit * Table::limit));
  const V p = polynomial<Table::p>(d, square);
  const V q = horner<Table::q, 1>(d, Add(square, Set(d, Table::q[0])), square);
  return clip(d, Div(Mul(u, p), q), 1);
}

// The nearest whole number n to a value, and 2^(n + kBias), which must be a normal number.
template <int kBias, class D, class V = Vec<D>>
struct Rounded {
  V whole;
  V power;

  // Adding 1.5 times 2 to the fraction's width rounds, and leaves the exponent in the last bits.
  DYT_INLINE Rounded(D d, V value) {
    const V rounder = Set(d, (kIsDouble<D> ? 0x1.8p52 + 1023 : 0x1.8p23 + 127) + kBias);
    const V sum = Add(value, rounder);
    whole = Sub(sum, rounder);
    power = BitCast(d, ShiftLeft<(kIsDouble<D> ? 52 : 23)>(BitCast(RebindToUnsigned<D>(), sum)));
  }
};

// exp(x) = 2^n * exp(x - n ln 2), for x <= 0. Scaling in two steps keeps subnormal results.
template <class D, class V>
DYT_INLINE V exp_of_negative(D d, V x) {
  using Table = math::ExpTable<TFromD<D>>;
  x = AtLeast(x, Set(d, kIsDouble<D> ? -746 : -104));
  const Rounded<64, D> n(d, Mul(x, Set(d, TFromD<D>(1.4426950408889634))));
  const V rest =
      NegMulAdd(n.whole, Set(d, Table::ln2[1]), NegMulAdd(n.whole, Set(d, Table::ln2[0]), x));
  return Mul(Mul(polynomial<Table::p>(d, rest), n.power), Set(d, 0x1p-64));
}

template <class D, class V>
DYT_INLINE V zero_in_saturation(D d, V value, V slope) {
  return IfThenZeroElse(Eq(Abs(value), Set(d, 1)), slope);
}

}  // namespace dyt::DYT_TARGET
