// Loads and stores that convert between a stored dtype and the vectors that we compute in.
#pragma once

#include <cstdint>

#include "cpu/bfloat16_bits.hpp"
#include "math/primitives.hpp"

namespace dyt::DYT_TARGET {

// Loops take two vectors a step: their work overlaps, and as bfloat16 they fill one register.
template <class Real>
struct PairOf {
  Vec<ScalableTag<Real>> vectors[2];
  DYT_INLINE auto operator[](int index) const { return vectors[index]; }
};

template <class E>
using TagOf = ScalableTag<typename E::Real>;
template <class E>
using VecOf = Vec<TagOf<E>>;
template <class E>
inline constexpr int kStep = 2 * kLanes<typename E::Real>;

template <class V, class D>
DYT_INLINE void put(V v, D d, TFromD<D>* to, bool stream) {
  if (stream) [[unlikely]] {
    Stream(v, d, to);
  } else {
    StoreU(v, d, to);
  }
}

// An element type loads a vector, and stores a pair. `store` returns the pair as it was rounded.
template <class Lane>
struct Native {
  using Stored = Lane;
  using Real = Lane;

  DYT_INLINE static auto load(const Lane* from) { return LoadU(ScalableTag<Lane>(), from); }

  DYT_INLINE static PairOf<Lane> store(PairOf<Lane> v, Lane* to, bool stream) {
    put(v[0], ScalableTag<Lane>(), to, stream);
    put(v[1], ScalableTag<Lane>(), to + kLanes<Lane>, stream);
    return v;
  }
};

struct Float16 {
  using Stored = std::uint16_t;
  using Real = float;

  DYT_INLINE static Floats load(const Stored* from) { return FromFloat16(LoadU(HalfTag(), from)); }

  DYT_INLINE static PairOf<float> store(PairOf<float> v, Stored* to, bool stream) {
    const Halves first = ToFloat16(v[0]);
    const Halves second = ToFloat16(v[1]);
    put(first, HalfTag(), to, stream);
    put(second, HalfTag(), to + kLanes<float>, stream);
    return {FromFloat16(first), FromFloat16(second)};
  }
};

// Rounded by hand: Highway 1.0 truncates, and AVX-512's own instruction flushes subnormals.
struct Bfloat16 {
  using Stored = std::uint16_t;
  using Real = float;

  DYT_INLINE static Floats load(const Stored* from) { return load_as_upper_bits(from); }

  DYT_INLINE static PairOf<float> store(PairOf<float> v, Stored* to, bool stream) {
    const ScalableTag<Stored> d;
    const ScalableTag<std::int16_t> as_signed;
    const auto [upper, lower] = split_bits(v[0], v[1]);
    // To nearest even: up from a lower half of 0x8000 if the upper is odd, and else from 0x8001.
    const Shorts carry = ShiftRight<15>(SaturatedSub(lower, AndNot(upper, Set(d, 1))));
    // Saturation and the signed maximum keep the NaNs 0xffff and 0x7fff from wrapping to zero.
    const Shorts rounded = in_order(
        BitCast(d, Max(BitCast(as_signed, SaturatedAdd(upper, carry)), BitCast(as_signed, upper))));
    put(rounded, d, to, stream);
    Stored copy[2 * kLanes<float>];
    StoreU(rounded, d, copy);
    return {load(copy), load(copy + kLanes<float>)};
  }
};

template <class E>
DYT_INLINE void prefetch(const typename E::Stored* at, std::int64_t bytes_ahead) {
  // As an integer, since the address may lie past the end.
  const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(at) + bytes_ahead;
  for (unsigned line = 0; line < kStep<E> * sizeof *at; line += 64) {
    __builtin_prefetch(
        reinterpret_cast<const void*>(address + line));  // NOLINT(performance-no-int-to-ptr)
  }
}

// Ways to touch memory, so that one loop body serves a row's middle and its end.
struct Whole {
  bool stream = false;  // store past the cache, to aligned addresses

  template <class E>
  DYT_INLINE PairOf<typename E::Real> load(E, const typename E::Stored* from) const {
    return {E::load(from), E::load(from + kStep<E> / 2)};
  }
  template <class E>
  DYT_INLINE auto store(E, PairOf<typename E::Real> v, typename E::Stored* to) const {
    return E::store(v, to, stream);
  }
};

// Fewer elements than a step. The other lanes load as zero.
struct Partial {
  std::int64_t count;

  template <class E>
  DYT_INLINE auto load(E e, const typename E::Stored* from) const {
    typename E::Stored lanes[kStep<E>];
    read(from, count * sizeof *from, lanes);
    return Whole().load(e, lanes);
  }
  template <class E>
  DYT_INLINE auto store(E e, PairOf<typename E::Real> v, typename E::Stored* to) const {
    typename E::Stored lanes[kStep<E>];
    const auto rounded = Whole().store(e, v, lanes);
    write(lanes, count * sizeof *to, to);
    return rounded;
  }

 private:
#ifdef __AVX512BW__
  DYT_INLINE static __mmask64 mask(unsigned bytes, unsigned skipped) {
    return _bzhi_u64(~0ULL, bytes > skipped ? bytes - skipped : 0);
  }
  template <class T, int kCount>
  DYT_INLINE static void read(const T* from, unsigned bytes, T (&lanes)[kCount]) {
    for (unsigned i = 0; i < kCount; i += 64 / sizeof(T)) {
      _mm512_storeu_si512(lanes + i, _mm512_maskz_loadu_epi8(mask(bytes, i * sizeof(T)), from + i));
    }
  }
  template <class T, int kCount>
  DYT_INLINE static void write(const T (&lanes)[kCount], unsigned bytes, T* to) {
    for (unsigned i = 0; i < kCount; i += 64 / sizeof(T)) {
      _mm512_mask_storeu_epi8(to + i, mask(bytes, i * sizeof(T)), _mm512_loadu_si512(lanes + i));
    }
  }
#else
  // A move for each set bit of the size is quicker than a call to memcpy.
  template <unsigned kPiece>
  DYT_INLINE static void copy(const void* from, unsigned bytes, void* to) {
    const unsigned done = bytes & ~(2 * kPiece - 1);
    if ((bytes & kPiece) != 0) {
      __builtin_memcpy(static_cast<char*>(to) + done, static_cast<const char*>(from) + done,
                       kPiece);
    }
    if constexpr (kPiece > 2) copy<kPiece / 2>(from, bytes, to);
  }
  template <class T, int kCount>
  [[gnu::noinline]] static void read(const T* from, unsigned bytes, T (&lanes)[kCount]) {
    __builtin_memset(lanes, 0, sizeof lanes);
    copy<sizeof lanes / 2>(from, bytes, lanes);
  }
  template <class T, int kCount>
  [[gnu::noinline]] static void write(const T (&lanes)[kCount], unsigned bytes, T* to) {
    copy<sizeof lanes / 2>(lanes, bytes, to);
  }
#endif
};

}  // namespace dyt::DYT_TARGET
