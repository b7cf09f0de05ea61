// The primitives under Highway's names, on the vector types of GCC and Clang. Unlike a loop left
// to the auto-vectoriser, these cannot fall back to scalar code unnoticed.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#if defined(__AVX512F__)
#define DYT_VECTOR_BYTES 64
#define DYT_X86(name) _mm512_##name
#elif defined(__AVX2__)
#define DYT_VECTOR_BYTES 32
#define DYT_X86(name) _mm256_##name
#elif defined(__SSE2__)
#define DYT_VECTOR_BYTES 16
#define DYT_X86(name) _mm_##name
#else
#define DYT_VECTOR_BYTES 16
#endif

#if defined(DYT_X86)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define DYT_SIMD "portable"

namespace dyt::DYT_TARGET {

template <class Lane>
inline constexpr int kLanes = DYT_VECTOR_BYTES / sizeof(Lane);

template <class Lane, int Bytes = DYT_VECTOR_BYTES>
struct ScalableTag {
  using T = Lane;
  typedef Lane Vector __attribute__((vector_size(Bytes)));
};
template <class D>
using Vec = typename D::Vector;
template <class D>
using TFromD = typename D::T;
template <class D>
using RebindToUnsigned =
    ScalableTag<std::conditional_t<sizeof(TFromD<D>) == 4, std::uint32_t, std::uint64_t>>;

using Floats = Vec<ScalableTag<float>>;
using Doubles = Vec<ScalableTag<double>>;
using Words = Vec<ScalableTag<std::uint32_t>>;
using Shorts = Vec<ScalableTag<std::uint16_t>>;
using HalfTag = ScalableTag<std::uint16_t, DYT_VECTOR_BYTES / 2>;
using Halves = Vec<HalfTag>;

// clang-format off
// Subtracting zero broadcasts, and unlike adding it keeps the sign of -0.
template <class D> DYT_INLINE Vec<D> Set(D, TFromD<D> value) { return value - Vec<D>{}; }
template <class D> DYT_INLINE Vec<D> Zero(D) { return Vec<D>{}; }
template <class D, class V> DYT_INLINE Vec<D> BitCast(D, V v) { return (Vec<D>)v; }
template <class V> DYT_INLINE V Add(V a, V b) { return a + b; }
template <class V> DYT_INLINE V Sub(V a, V b) { return a - b; }
template <class V> DYT_INLINE V Mul(V a, V b) { return a * b; }
template <class V> DYT_INLINE V Div(V a, V b) { return a / b; }
template <class V> DYT_INLINE V Neg(V v) { return -v; }
template <class V> DYT_INLINE V AndNot(V negated, V b) { return ~negated & b; }
template <class V> DYT_INLINE V Max(V a, V b) { return a > b ? a : b; }
template <int Bits, class V> DYT_INLINE V ShiftLeft(V v) { return v << Bits; }
template <int Bits, class V> DYT_INLINE V ShiftRight(V v) { return v >> Bits; }
template <class V> DYT_INLINE auto Eq(V a, V b) { return a == b; }
template <class V> DYT_INLINE auto Lt(V a, V b) { return a < b; }
template <class M, class V> DYT_INLINE V IfThenElse(M mask, V yes, V no) { return mask ? yes : no; }
template <class M, class V> DYT_INLINE V IfThenZeroElse(M mask, V no) { return mask ? V{} : no; }
// clang-format on

template <class V>
DYT_INLINE V Abs(V v) {
  using Bits = decltype(Eq(v, v));
  return (V)((Bits)v & ~(Bits)Neg(V{}));
}

template <class V>
DYT_INLINE V CopySignToAbs(V magnitude, V sign) {
  using Bits = decltype(Eq(sign, sign));
  return (V)((Bits)magnitude | ((Bits)sign & (Bits)Neg(V{})));
}

template <class D>
DYT_INLINE Vec<D> LoadU(D, const TFromD<D>* from) {
  Vec<D> v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

template <class D>
DYT_INLINE void StoreU(Vec<D> v, D, TFromD<D>* to) {
  __builtin_memcpy(to, &v, sizeof v);
}

template <class D>
DYT_INLINE TFromD<D> Total(D, Vec<D> v) {
  if constexpr (sizeof v == 2 * sizeof v[0]) {
    return v[0] + v[1];
  } else {
    using Half = ScalableTag<TFromD<D>, sizeof v / 2>;
    Vec<Half> halves[2];
    __builtin_memcpy(halves, &v, sizeof v);
    return Total(Half(), halves[0] + halves[1]);
  }
}

}  // namespace dyt::DYT_TARGET

#if defined(DYT_X86)
#include "math/simd/portable_x86.hpp"
#else
#include "math/simd/portable_generic.hpp"
#endif
#if !defined(__F16C__) && !defined(__aarch64__)
#include "math/simd/portable_float16.hpp"
#endif

namespace dyt::DYT_TARGET {

template <int kFirst, int... kIndex>
DYT_INLINE Shorts EveryOther(Floats a, Floats b, std::integer_sequence<int, kIndex...>) {
#ifdef __clang__
  return __builtin_shufflevector((Shorts)a, (Shorts)b, (2 * kIndex + kFirst)...);
#else
  return __builtin_shuffle((Shorts)a, (Shorts)b, Shorts{(2 * kIndex + kFirst)...});
#endif
}

// The upper, or the lower, 16 bits of each lane of a and then of b.
static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
DYT_INLINE Shorts UpperBits(Floats a, Floats b) {
  return EveryOther<1>(a, b, std::make_integer_sequence<int, kLanes<std::uint16_t>>());
}
DYT_INLINE Shorts LowerBits(Floats a, Floats b) {
  return EveryOther<0>(a, b, std::make_integer_sequence<int, kLanes<std::uint16_t>>());
}

template <class V>
DYT_INLINE V NegMulAdd(V a, V b, V c) {
  return MulAdd(-a, b, c);
}

}  // namespace dyt::DYT_TARGET
