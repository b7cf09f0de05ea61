// What forward and backward share: a thread's part of a task, and its parameters.
#pragma once

#include <cstdint>

#include "cuda/elements.cuh"
#include "cuda/work.hpp"

namespace dyt::DYT_TARGET {

using cuda::kThreads;
using cuda::Tiling;
using cuda::Work;

// Adding -0 changes nothing, not even the sign of a zero.
inline constexpr float kNothing = -0.0F;

struct Task {
  std::int64_t plane;
  std::int64_t chunk;
  std::int64_t tile;
};

// Every thread of a block sees the same tasks, so `body` may wait at a barrier.
template <class Body>
DYT_INLINE void for_each_task(const Tiling& tiling, const Body& body) {
  for (std::int64_t plane = blockIdx.z; plane < tiling.planes; plane += gridDim.z) {
    for (std::int64_t chunk = blockIdx.y; chunk < tiling.chunks; chunk += gridDim.y) {
      for (std::int64_t tile = blockIdx.x; tile < tiling.tiles; tile += gridDim.x) {
        body(Task{plane, chunk, tile});
      }
    }
  }
}

// One thread's columns of a task.
template <class Pack>
class Strip {
 public:
  DYT_INLINE Strip(const Tiling& tiling, const Task& task)
      : tiling_(tiling),
        task_(task),
        column_((task.tile * blockDim.x + threadIdx.x) * Pack::kWidth) {}

  // The last tile may be wider than what is left of the row.
  [[nodiscard]] DYT_INLINE bool exists() const { return column_ < tiling_.columns; }
  [[nodiscard]] DYT_INLINE std::int64_t offset() const {
    return task_.plane * tiling_.columns + column_;
  }

  DYT_INLINE void read(const dyt_parameter& parameter, float absent,
                       float (&values)[Pack::kWidth]) const {
    if (Pack::kWidth > 1 && tiling_.channels_first) {
      const float value = read_one(parameter, task_.plane, absent);
      DYT_UNROLL
      for (int i = 0; i < Pack::kWidth; ++i) values[i] = value;
    } else {
      read_parameter(parameter, tiling_.channels_first ? task_.plane : column_, absent, values);
    }
  }

  // Calls body(row, x, other) down the strip. The loads of a batch of rows all start before the
  // first is used: it takes tens of kilobytes in flight on each multiprocessor to fill the bus.
  // A thread reads an element before it writes it, so an output may be an input.
  template <bool kWithOther, class Body>
  DYT_INLINE void walk(const Work& work, const Body& body) const {
    constexpr int kBatch = kWithOther ? 2 : 4;
    const std::int64_t top = task_.chunk * tiling_.chunk_rows;
    const std::int64_t left = tiling_.rows - top;
    const int rows = left < tiling_.chunk_rows ? static_cast<int>(left) : tiling_.chunk_rows;
    const auto depth = static_cast<int>(blockDim.y);
    DYT_KEEP_ROLLED
    for (auto first = static_cast<int>(threadIdx.y); first < rows; first += kBatch * depth) {
      Pack x[kBatch] = {};
      Pack other[kBatch] = {};
      DYT_UNROLL
      for (int k = 0; k < kBatch; ++k) {
        const int row = first + k * depth;
        if (row < rows) x[k] = load<Pack>(work.x, top + row, offset());
        if (kWithOther && row < rows) other[k] = load<Pack>(work.other, top + row, offset());
      }
      DYT_UNROLL
      for (int k = 0; k < kBatch; ++k) {
        const int row = first + k * depth;
        if (row < rows) body(top + row, x[k], other[k]);
      }
    }
  }

 private:
  const Tiling& tiling_;
  Task task_;
  std::int64_t column_;
};

// x to the argument of the squash S.
template <class S>
struct Argument {
  float alpha;
  float shift;

  DYT_INLINE explicit Argument(const dyt_layer& layer)
      : alpha(read_one(layer.alpha, 0, 0)),
        shift(S::kShifted ? read_one(layer.shift, 0, kNothing) : kNothing) {}

  DYT_INLINE float operator()(float x) const {
    constexpr auto kGain = static_cast<float>(S::kGain);
    return S::kShifted ? MulAdd(alpha * kGain, x, shift * kGain) : alpha * kGain * x;
  }
};

}  // namespace dyt::DYT_TARGET
