// Looks bytes up in a table of 256, with the shuffles that each instruction set has. They differ
// too much in reach for one portable form.
#pragma once

#include <cstdint>

#include "math/primitives.hpp"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// SSE2 has no shuffle of bytes. SSSE3 does, and nearly every processor with the one has the other.
#if defined(__x86_64__) && !defined(__SSSE3__)
#define DYT_SHUFFLES [[gnu::target("ssse3")]]
#define DYT_CAN_SHUFFLE __builtin_cpu_supports("ssse3")
#else
#define DYT_SHUFFLES
#define DYT_CAN_SHUFFLE true
#endif

namespace dyt::DYT_TARGET {

// Each ByteTable has kBytes, and look_up(from, to, stream) for that many.
#if defined(__AVX512BW__)
// Permutes 16-bit words, since only later processors can permute bytes. A byte's upper 7 bits
// choose among the table's 128 words, and its lowest bit chooses the half.
struct ByteTable {
  static constexpr int kBytes = 64;
  __m512i quarters[4];

  DYT_INLINE explicit ByteTable(const std::uint8_t* table) {
    __builtin_memcpy(quarters, table, sizeof quarters);
  }

  // The word for the upper byte of each word of `bytes`.
  [[nodiscard]] DYT_INLINE __m512i words(__m512i bytes) const {
    const __m512i index = _mm512_srli_epi16(bytes, 9);
    return _mm512_mask_blend_epi16(_mm512_movepi16_mask(bytes),
                                   _mm512_permutex2var_epi16(quarters[0], index, quarters[1]),
                                   _mm512_permutex2var_epi16(quarters[2], index, quarters[3]));
  }

  DYT_INLINE void look_up(const std::uint8_t* from, std::uint8_t* to, bool stream) const {
    constexpr __mmask64 kUpper = 0xaaaaaaaaaaaaaaaa;
    const __m512i bytes = _mm512_loadu_si512(from);
    const __m512i lower = words(_mm512_slli_epi16(bytes, 8));
    const __m512i upper = words(bytes);
    const __m512i result =
        _mm512_mask_blend_epi8(_mm512_test_epi8_mask(bytes, _mm512_set1_epi8(1)),
                               _mm512_mask_blend_epi8(kUpper, lower, _mm512_slli_epi16(upper, 8)),
                               _mm512_mask_blend_epi8(kUpper, _mm512_srli_epi16(lower, 8), upper));
    if (stream) return _mm512_stream_si512(reinterpret_cast<__m512i*>(to), result);
    _mm512_storeu_si512(to, result);
  }
};

#elif defined(__x86_64__)
// A shuffle reaches 16 entries, and gives 0 for a negative index. Taking 16 off the index at each
// step leaves steps 0 to k alive for a byte of row k. Each row is stored xor the row before it, so
// those steps add up to row k. The table's two halves share the indices.
struct ByteTable {
#ifdef __AVX2__
  static constexpr int kBytes = 32;
  using Register = __m256i;
#else
  static constexpr int kBytes = 16;
  using Register = __m128i;
#endif
  typedef std::int8_t Bytes __attribute__((vector_size(kBytes)));
  Bytes rows[2][8];

  DYT_INLINE explicit ByteTable(const std::uint8_t* table) {
    for (auto& half : rows) {
      Bytes before{};
      for (Bytes& row : half) {
        const __m128i entries = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
#ifdef __AVX2__
        const auto repeated = (Bytes)_mm256_broadcastsi128_si256(entries);
#else
        const auto repeated = (Bytes)entries;
#endif
        row = repeated ^ before;
        before = repeated;
        table += 16;
      }
    }
  }

  DYT_SHUFFLES DYT_INLINE static Bytes shuffle(Bytes row, Bytes index) {
#ifdef __AVX2__
    return (Bytes)_mm256_shuffle_epi8((Register)row, (Register)index);
#else
    return (Bytes)_mm_shuffle_epi8((Register)row, (Register)index);
#endif
  }

  DYT_SHUFFLES DYT_INLINE void look_up(const std::uint8_t* from, std::uint8_t* to,
                                       bool stream) const {
    Bytes bytes;
    __builtin_memcpy(&bytes, from, kBytes);
    Bytes index = bytes & 127;
    Bytes positive = shuffle(rows[0][0], index);
    Bytes negative = shuffle(rows[1][0], index);
#pragma GCC unroll 7
    for (int step = 1; step < 8; ++step) {
      index -= 16;
      positive ^= shuffle(rows[0][step], index);
      negative ^= shuffle(rows[1][step], index);
    }
    const Bytes result = bytes < 0 ? negative : positive;
#ifdef __AVX2__
    if (stream) return _mm256_stream_si256(reinterpret_cast<Register*>(to), (Register)result);
#else
    if (stream) return _mm_stream_si128(reinterpret_cast<Register*>(to), (Register)result);
#endif
    __builtin_memcpy(to, &result, kBytes);
  }
};

#elif defined(__aarch64__)
// A lookup reaches 64 entries, and leaves a byte as it was if its index is past them.
struct ByteTable {
  static constexpr int kBytes = 16;
  uint8x16x4_t quarters[4];

  DYT_INLINE explicit ByteTable(const std::uint8_t* table)
      : quarters{vld1q_u8_x4(table), vld1q_u8_x4(table + 64), vld1q_u8_x4(table + 128),
                 vld1q_u8_x4(table + 192)} {}

  DYT_INLINE void look_up(const std::uint8_t* from, std::uint8_t* to, bool /*stream*/) const {
    const uint8x16_t index = vld1q_u8(from);
    uint8x16_t result = vqtbl4q_u8(quarters[0], index);
    result = vqtbx4q_u8(result, quarters[1], index ^ 64);
    result = vqtbx4q_u8(result, quarters[2], index ^ 128);
    vst1q_u8(to, vqtbx4q_u8(result, quarters[3], index ^ 192));
  }
};

#else
struct ByteTable {
  static constexpr int kBytes = 1;
  const std::uint8_t* values;

  DYT_INLINE explicit ByteTable(const std::uint8_t* table) : values(table) {}
  DYT_INLINE void look_up(const std::uint8_t* from, std::uint8_t* to, bool /*stream*/) const {
    *to = values[*from];
  }
};
#endif

// Returns where it stopped, less than a vector before `end`.
DYT_SHUFFLES inline std::int64_t look_up_vectors(const std::uint8_t* table, const std::uint8_t* x,
                                                 std::uint8_t* y, std::int64_t i, std::int64_t end,
                                                 bool stream) {
  const ByteTable shuffled(table);
  for (; i + ByteTable::kBytes <= end; i += ByteTable::kBytes) {
    shuffled.look_up(x + i, y + i, stream);
  }
  return i;
}

inline void look_up(const std::uint8_t* table, const std::uint8_t* x, std::uint8_t* y,
                    std::int64_t count, bool stream) {
  std::int64_t i = 0;
  // Only aligned addresses can be streamed to.
  for (; stream && i < count && reinterpret_cast<std::uintptr_t>(y + i) % 64 != 0; ++i) {
    y[i] = table[x[i]];
  }
  if (DYT_CAN_SHUFFLE) i = look_up_vectors(table, x, y, i, count, stream);
  for (; i < count; ++i) y[i] = table[x[i]];
  if (stream) FlushStream();
}

}  // namespace dyt::DYT_TARGET
