// The seam between the driver, which is compiled once, and the kernels of each instruction set.
#pragma once

#include <cstdint>

#include "dyt/base.h"

namespace dyt::cpu {

inline constexpr int kDtypes = 4;
inline constexpr int kPadding = 32;
// An output this large would only push the input out of the cache.
inline constexpr std::int64_t kStreamBytes = std::int64_t{16} << 20;

// Which axis of a block the weight and bias run along.
enum Axis { kAlongColumns, kAlongRows, kAxes };

// What comes before the squash: alpha * x, that plus a shift, or both with a value a channel.
enum Inner { kScaled, kShifted, kPerChannel, kInners };

template <class Memory>
struct Plane {
  Memory* data = nullptr;
  std::int64_t stride = 0;  // in elements
  std::int64_t ahead = 0;   // how many bytes further on to prefetch
};

// Rows of dense columns. "Real" is double for float64 activations, and float for the others.
struct Block {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  Plane<const void> x;
  Plane<const void> other;  // the residual, or dy
  Plane<void> out;          // y, or dx
  Plane<void> sum;          // x + residual
  double alpha = 0;
  double shift = 0;
  const void* alphas = nullptr;  // Real; if set, these two take the place of alpha and shift
  const void* shifts = nullptr;  // Real
  const void* weight = nullptr;  // Real
  const void* bias = nullptr;    // Real
  bool stream = false;           // write past the cache; never set for work in place
};

// What backward adds to. The arrays are padded to a multiple of kPadding values.
struct Sums {
  double alpha = 0;
  double shift = 0;
  void* weight = nullptr;  // Real
  void* bias = nullptr;    // Real
  void* alphas = nullptr;  // Real, where the block has alphas
  void* shifts = nullptr;  // Real
};

struct Operations {
  void (*forward)(const Block&);
  void (*add_forward)(const Block&);
  void (*backward)(const Block&, Sums&);
};

struct Conversions {
  void (*to_real)(const void* from, void* to, std::int64_t count);
  void (*from_real)(const void* from, void* to, std::int64_t count);
  // Adds Real values to doubles, and leaves them zero.
  void (*drain)(void* from, double* to, std::int64_t count);
};

struct Kernels {
  const char* name;
  Operations operations[DYT_SQUASH_COUNT][kDtypes][kAxes][kInners];
  Conversions conversions[kDtypes];
  // sum may be x or residual itself.
  void (*add)(const float* x, const float* residual, float* sum, std::int64_t count);
  // y = table[x]. `stream` is as in a Block, but y need not be aligned.
  void (*look_up)(const std::uint8_t* table, const std::uint8_t* x, std::uint8_t* y,
                  std::int64_t count, bool stream);
};

const Kernels& active_kernels();

}  // namespace dyt::cpu
