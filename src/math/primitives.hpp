// The vector operations that a squash may use, in the namespace dyt::DYT_TARGET.
//
// Code that includes this is compiled once an instruction set. It must define nothing outside that
// namespace and call no inline library function: the linker could keep the AVX-512 copy for all.
#pragma once

#ifdef DYT_SCALAR
#define DYT_INLINE __device__ __forceinline__
#else
#define DYT_INLINE [[gnu::always_inline]] inline
#endif

#if defined(DYT_SCALAR)
#include "math/simd/scalar.hpp"
#elif defined(DYT_HIGHWAY)
#include "math/simd/highway.hpp"
#else
#include "math/simd/portable.hpp"
#endif

#if defined(__AVX512F__) && !defined(DYT_SCALAR)
#define DYT_HAS_TABLES

namespace dyt::DYT_TARGET {

// The entry that the last five bits of each lane name.
DYT_INLINE Floats by_last_five_bits(const float (&table)[32], Floats v) {
  const auto index = __builtin_bit_cast(__m512i, v);
  return __builtin_bit_cast(
      Floats, _mm512_permutex2var_ps(_mm512_loadu_ps(table), index, _mm512_loadu_ps(table + 16)));
}

}  // namespace dyt::DYT_TARGET
#endif
