// The rest of portable.hpp on x86: what vector operators cannot say, or say slowly.
#pragma once

namespace dyt::DYT_TARGET {

// x86 returns the second operand if either is NaN, so a NaN in v stays.
DYT_INLINE Floats AtMost(Floats v, Floats limit) { return DYT_X86(min_ps)(limit, v); }
DYT_INLINE Doubles AtMost(Doubles v, Doubles limit) { return DYT_X86(min_pd)(limit, v); }
DYT_INLINE Floats AtLeast(Floats v, Floats limit) { return DYT_X86(max_ps)(limit, v); }
DYT_INLINE Doubles AtLeast(Doubles v, Doubles limit) { return DYT_X86(max_pd)(limit, v); }
DYT_INLINE Floats Sqrt(Floats v) { return DYT_X86(sqrt_ps)(v); }
DYT_INLINE Doubles Sqrt(Doubles v) { return DYT_X86(sqrt_pd)(v); }

#if defined(__FMA__)
DYT_INLINE Floats MulAdd(Floats a, Floats b, Floats c) { return DYT_X86(fmadd_ps)(a, b, c); }
DYT_INLINE Doubles MulAdd(Doubles a, Doubles b, Doubles c) { return DYT_X86(fmadd_pd)(a, b, c); }
#else
template <class V>
DYT_INLINE V MulAdd(V a, V b, V c) {
  return a * b + c;
}
#endif

#if defined(__AVX512F__)
using Register = __m512i;
using HalfRegister = __m256i;
#elif defined(__AVX2__)
using Register = __m256i;
using HalfRegister = __m128i;
#else
using Register = __m128i;
#endif

DYT_INLINE Shorts SaturatedSub(Shorts a, Shorts b) {
  return (Shorts)DYT_X86(subs_epu16)((Register)a, (Register)b);
}
DYT_INLINE Shorts SaturatedAdd(Shorts a, Shorts b) {
  return (Shorts)DYT_X86(adds_epu16)((Register)a, (Register)b);
}

DYT_INLINE Words Extend(Halves halves) {
#if defined(__AVX2__)
  return (Words)DYT_X86(cvtepu16_epi32)((HalfRegister)halves);
#else
  return __builtin_convertvector(halves, Words);
#endif
}

#if defined(__F16C__)
DYT_INLINE Floats FromFloat16(Halves halves) { return DYT_X86(cvtph_ps)((HalfRegister)halves); }
DYT_INLINE Halves ToFloat16(Floats v) {
  return (Halves)DYT_X86(cvtps_ph)(v, _MM_FROUND_TO_NEAREST_INT);
}
#endif

template <class D>
DYT_INLINE void Stream(Vec<D> v, D d, TFromD<D>* aligned) {
  if constexpr (sizeof v == 64) {
    _mm512_stream_si512((__m512i*)aligned, (__m512i)v);
  } else if constexpr (sizeof v == 32) {
    _mm256_stream_si256((__m256i*)aligned, (__m256i)v);
  } else if constexpr (sizeof v == 16) {
    _mm_stream_si128((__m128i*)aligned, (__m128i)v);
  } else {
    StoreU(v, d, aligned);
  }
}

DYT_INLINE void FlushStream() { _mm_sfence(); }

}  // namespace dyt::DYT_TARGET
