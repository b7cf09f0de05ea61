// The rest of portable.hpp on NEON and on processors that we know nothing of.
#pragma once

namespace dyt::DYT_TARGET {

template <class V>
DYT_INLINE V AtMost(V v, V limit) {
  return v > limit ? limit : v;
}
template <class V>
DYT_INLINE V AtLeast(V v, V limit) {
  return v < limit ? limit : v;
}

DYT_INLINE Words Extend(Halves halves) { return __builtin_convertvector(halves, Words); }
DYT_INLINE Shorts SaturatedSub(Shorts a, Shorts b) { return Max(a, b) - b; }
DYT_INLINE Shorts SaturatedAdd(Shorts a, Shorts b) { return (a + b) | (Shorts)(a + b < a); }

template <class D>
DYT_INLINE void Stream(Vec<D> v, D d, TFromD<D>* aligned) {
  StoreU(v, d, aligned);
}
DYT_INLINE void FlushStream() {}

#if defined(__aarch64__)
DYT_INLINE Floats MulAdd(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
DYT_INLINE Doubles MulAdd(Doubles a, Doubles b, Doubles c) { return vfmaq_f64(c, a, b); }
DYT_INLINE Floats Sqrt(Floats v) { return vsqrtq_f32(v); }
DYT_INLINE Doubles Sqrt(Doubles v) { return vsqrtq_f64(v); }
DYT_INLINE Floats FromFloat16(Halves halves) { return vcvt_f32_f16((float16x4_t)halves); }
DYT_INLINE Halves ToFloat16(Floats v) { return (Halves)vcvt_f16_f32(v); }
#else
template <class V>
DYT_INLINE V MulAdd(V a, V b, V c) {
  return a * b + c;
}
template <class V>
DYT_INLINE V Sqrt(V v) {
  for (unsigned i = 0; i < sizeof v / sizeof v[0]; ++i) v[i] = __builtin_sqrt(v[i]);
  return v;
}
#endif

}  // namespace dyt::DYT_TARGET
