// The primitives under Highway's names, on the one float of a CUDA thread.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace dyt::DYT_TARGET {

template <class Lane>
struct ScalableTag {
  using T = Lane;
};
template <class D>
using TFromD = typename D::T;
template <class D>
using Vec = TFromD<D>;
template <class D>
using RebindToUnsigned = ScalableTag<std::uint32_t>;
using FloatTag = ScalableTag<float>;

// clang-format off
DYT_INLINE float Set(FloatTag, float value) { return value; }
DYT_INLINE float Zero(FloatTag) { return 0; }
DYT_INLINE float BitCast(FloatTag, std::uint32_t bits) { return __uint_as_float(bits); }
DYT_INLINE std::uint32_t BitCast(ScalableTag<std::uint32_t>, float v) { return __float_as_uint(v); }
DYT_INLINE float Add(float a, float b) { return a + b; }
DYT_INLINE float Sub(float a, float b) { return a - b; }
DYT_INLINE float Mul(float a, float b) { return a * b; }
DYT_INLINE float MulAdd(float a, float b, float c) { return fmaf(a, b, c); }
DYT_INLINE float NegMulAdd(float a, float b, float c) { return fmaf(-a, b, c); }
DYT_INLINE float Sqrt(float v) { return sqrtf(v); }
DYT_INLINE float Neg(float v) { return -v; }
DYT_INLINE float Abs(float v) { return fabsf(v); }
DYT_INLINE float CopySignToAbs(float magnitude, float sign) { return copysignf(magnitude, sign); }
template <int Bits> DYT_INLINE std::uint32_t ShiftLeft(std::uint32_t v) { return v << Bits; }
DYT_INLINE bool Eq(float a, float b) { return a == b; }
DYT_INLINE bool Lt(float a, float b) { return a < b; }
DYT_INLINE float IfThenElse(bool mask, float yes, float no) { return mask ? yes : no; }
DYT_INLINE float IfThenZeroElse(bool mask, float no) { return mask ? 0 : no; }
// clang-format on

// Unlike fminf and fmaxf, both keep a NaN in v. From sm_80 on, that is one instruction.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
DYT_INLINE float AtMost(float v, float limit) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(v) : "f"(limit));
  return v;
}
DYT_INLINE float AtLeast(float v, float limit) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(v) : "f"(limit));
  return v;
}
#else
DYT_INLINE float AtMost(float v, float limit) { return v > limit ? limit : v; }
DYT_INLINE float AtLeast(float v, float limit) { return v < limit ? limit : v; }
#endif

// Good to one unit in the last place. The intrinsic spends four more instructions on subnormals.
DYT_INLINE float RoughReciprocal(float v) {
#ifdef __CUDACC__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(v));
  return v;
#else
  return __fdividef(1, v);
#endif
}

// For a normal divisor; one past 2^126 gives 0. A GPU's exact division branches to a subroutine,
// and its quick one can make a / a miss 1. One correction of the quick one rounds right but for
// near ties. The correction is NaN where an operand is infinite, and is not needed there.
DYT_INLINE float Div(float a, float b) {
  const float reciprocal = RoughReciprocal(b);
  const float rough = a * reciprocal;
  const float corrected = fmaf(-fmaf(b, rough, -a), reciprocal, rough);
  return Eq(corrected, corrected) ? corrected : rough;
}

}  // namespace dyt::DYT_TARGET
