#pragma once

#include "math/functions.hpp"

namespace dyt::DYT_TARGET {

// tanh. Relative error: at most 3e-7 over every float, and 1e-15 on sampled doubles.
//
// With the gain, tanh = (2^u - 1) / (2^u + 1). Split u = n + f and write 2^f = (a + f) / (a - f),
// where a is a short polynomial in f^2. With g = (2^n - 1) / 2,
//
//     tanh = (g * (a + f) + f) / (g * (a + f) + a).
//
// As f < a this is never above 1, and at n = 0 nothing cancels. It takes 7 multiplications where a
// rational function of this accuracy takes 11, and the multipliers are the bottleneck.
struct Tanh : Squash {
  static constexpr double kGain = 2.8853900817779268;  // 2 / ln 2

  template <class D, class V>
  DYT_INLINE static V value(D d, V u) {
    const V magnitude = AtMost(Abs(u), Set(d, 60));
    const Rounded<-1, D> n(d, magnitude);
    const V f = Sub(magnitude, n.whole);
    const V g = Sub(n.power, Set(d, 0.5));
    const V a = polynomial<math::TanhTable<TFromD<D>>::p>(d, Mul(f, f));
    const V sum = Add(a, f);
    return CopySignToAbs(Div(MulAdd(g, sum, f), MulAdd(g, sum, a)), u);
  }

  // Relative error: at most 8e-5, a fiftieth of bfloat16's smallest step. This is an odd rational
  // function of degree 5, divided out once and with the gain as its leading term. The limit is
  // where it first rounds to exactly 1.
  struct Coarse : Squash {
    using Table = math::CoarseTanhTable<float>;
    static constexpr double kGain = Table::gain;

    template <class D, class V>
    DYT_INLINE static V value(D d, V u) {
      const V v = clip(d, u, Table::limit);
      const V z = MulAdd(v, v, Set(d, Table::offset));
      return MulAdd(v, Div(z, polynomial<Table::p>(d, z)), v);
    }
  };

  template <class D, class V>
  DYT_INLINE static V slope(D d, V /*u*/, V t) {
    return NegMulAdd(t, t, Set(d, 1));
  }

#ifdef DYT_HAS_TABLES
  struct Stepped;
#endif
};

#ifdef DYT_HAS_TABLES
// The gain makes u a count of steps. Split u = n + f, take T = tanh(n steps) from a table, and
// write tanh(f steps) = f / a. Then the addition theorem gives
//
//     tanh = (T * a + f) / (T * f + a).
//
// That takes 12 instructions where the general form takes 15.
struct Tanh::Stepped : Tanh {
  using Table = math::SteppedTanhTable<float>;
  static constexpr double kGain = Table::gain;

  template <class D, class V>
  DYT_INLINE static V value(D d, V u) {
    const V clipped = clip(d, u, 15);
    const V rounder = Set(d, 0x1.8p23);
    const V sum = Add(clipped, rounder);
    const V f = Sub(clipped, Sub(sum, rounder));
    const V t = by_last_five_bits(Table::values, sum);
    const V a = polynomial<Table::p>(d, Mul(f, f));
    return Div(MulAdd(t, a, f), MulAdd(t, f, a));
  }
};
#endif

}  // namespace dyt::DYT_TARGET
