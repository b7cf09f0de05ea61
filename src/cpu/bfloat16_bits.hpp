// Moves 16-bit halves into and out of floats. On x86 this is a third of a bfloat16 loop's
// instructions, and neither Highway nor the compilers find the shortest way.
#pragma once

#include <cstdint>

#include "math/primitives.hpp"

namespace dyt::DYT_TARGET {

// The upper and the lower 16 bits of each lane of two vectors, in an order that in_order undoes.
struct SplitBits {
  Shorts upper;
  Shorts lower;
};

#if defined(__AVX2__) && !defined(__AVX512F__)

// AVX2 shuffles bytes only within each 128 bits. A load fills both alike at no cost.
DYT_INLINE Floats load_as_upper_bits(const std::uint16_t* from) {
  const __m256i twice = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)from));
  const __m256i spread = _mm256_setr_epi32(0x01008080, 0x03028080, 0x05048080, 0x07068080,
                                           0x09088080, 0x0b0a8080, 0x0d0c8080, 0x0f0e8080);
  return __builtin_bit_cast(Floats, _mm256_shuffle_epi8(twice, spread));
}

DYT_INLINE SplitBits split_bits(Floats a, Floats b) {
  constexpr std::int64_t kLower = 0x0d0c090805040100;
  constexpr std::int64_t kUpper = 0x0f0e0b0a07060302;
  const __m256i gather = _mm256_setr_epi64x(kLower, kUpper, kLower, kUpper);
  const __m256i first = _mm256_shuffle_epi8(__builtin_bit_cast(__m256i, a), gather);
  const __m256i second = _mm256_shuffle_epi8(__builtin_bit_cast(__m256i, b), gather);
  return {__builtin_bit_cast(Shorts, _mm256_unpackhi_epi64(first, second)),
          __builtin_bit_cast(Shorts, _mm256_unpacklo_epi64(first, second))};
}

DYT_INLINE Shorts in_order(Shorts v) {
  return __builtin_bit_cast(Shorts, _mm256_permute4x64_epi64(__builtin_bit_cast(__m256i, v), 0xd8));
}

#else

DYT_INLINE Floats load_as_upper_bits(const std::uint16_t* from) {
#ifdef __AVX512BW__
  const __m512i spread = _mm512_slli_epi32(
      _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15), 16);
  const __m512i halves = _mm512_castsi256_si512(_mm256_loadu_si256((const __m256i*)from));
  return __builtin_bit_cast(Floats, _mm512_maskz_permutexvar_epi16(0xaaaaaaaa, spread, halves));
#else
  return BitCast(ScalableTag<float>(), ShiftLeft<16>(Extend(LoadU(HalfTag(), from))));
#endif
}

DYT_INLINE SplitBits split_bits(Floats a, Floats b) { return {UpperBits(a, b), LowerBits(a, b)}; }

DYT_INLINE Shorts in_order(Shorts v) { return v; }

#endif

}  // namespace dyt::DYT_TARGET
