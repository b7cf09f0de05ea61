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

// A task's rows. The general kernels take any dyt_form. The others take only the usual one, which
// spares them a division, and registers for an alpha a column.
template <bool kGeneral>
struct Rows {
  std::int64_t example;
  std::int64_t top;
  int count;

  DYT_INLINE Rows(const Tiling& tiling, const Task& task)
      : example(kGeneral ? task.chunk / tiling.example_chunks : 0) {
    const std::int64_t above = (task.chunk - example * tiling.example_chunks) * tiling.chunk_rows;
    const std::int64_t left = tiling.rows - above;
    top = example * tiling.rows + above;
    count = left < tiling.chunk_rows ? static_cast<int>(left) : tiling.chunk_rows;
  }
};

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

  // The values that start at `first` are one a channel, or else that is the only one.
  DYT_INLINE void read(const dyt_parameter& parameter, std::int64_t first, float absent,
                       float (&values)[Pack::kWidth], bool per_channel = true) const {
    const std::int64_t channel = tiling_.channels_first ? task_.plane : column_;
    const std::int64_t at = per_channel ? first + channel : first;
    if (Pack::kWidth > 1 && (tiling_.channels_first || !per_channel)) {
      const float value = read_one(parameter, at, absent);
      DYT_UNROLL
      for (int i = 0; i < Pack::kWidth; ++i) values[i] = value;
    } else {
      read_parameter(parameter, at, absent, values);
    }
  }

 private:
  const Tiling& tiling_;
  Task task_;
  std::int64_t column_;
};

// A thread's way down its strip, always a few rows ahead with its loads, so that memory is busy
// during the arithmetic. The first loads start here: read the parameters while they are under way.
template <class Pack, bool kWithOther>
class Walk {
 public:
  DYT_INLINE Walk(const Work& work, std::int64_t top, int rows, std::int64_t offset)
      : work_(work), offset_(offset), top_(top), rows_(rows) {
    DYT_UNROLL
    for (int k = 0; k < kAhead; ++k) fetch(k, static_cast<int>(threadIdx.y + k * blockDim.y));
  }

  // Calls body(row, x, other). An element is read before it is written, so an output may be an
  // input.
  template <class Body>
  DYT_INLINE void each_row(const Body& body) {
    const auto depth = static_cast<int>(blockDim.y);
    DYT_KEEP_ROLLED
    for (auto first = static_cast<int>(threadIdx.y); first < rows_; first += kAhead * depth) {
      DYT_UNROLL
      for (int k = 0; k < kAhead; ++k) {
        const int row = first + k * depth;
        const Pack x = x_[k];
        const Pack other = other_[k];
        fetch(k, row + kAhead * depth);
        if (row < rows_) body(top_ + row, x, other);
      }
    }
  }

 private:
  // On an H100, more wide loads cost more in registers, and so in threads, than they gain.
  static constexpr int kLoads = Pack::kWidth > 1 ? 2 : 4;
  static constexpr int kAhead = kWithOther ? kLoads / 2 : kLoads;

  DYT_INLINE void fetch(int k, int row) {
    if (row >= rows_) return;
    x_[k] = load<Pack>(work_.x, top_ + row, offset_);
    if (kWithOther) other_[k] = load<Pack>(work_.other, top_ + row, offset_);
  }

  const Work& work_;
  std::int64_t offset_;
  std::int64_t top_;
  int rows_;
  Pack x_[kAhead] = {};
  Pack other_[kAhead] = {};
};

// The x of a thread's column i to the argument of the squash S.
template <class S, class Pack, bool kGeneral>
class Argument {
 public:
  DYT_INLINE Argument(const Work& work, [[maybe_unused]] const Strip<Pack>& strip) {
    if constexpr (kGeneral) {
      strip.read(work.layer.alpha, 0, 0, alpha_, work.form.alpha_per_channel != 0);
      strip.read(work.layer.shift, 0, kNothing, shift_, work.form.shift_per_channel != 0);
    } else {
      read_parameter(work.layer.alpha, 0, 0, alpha_);
      read_parameter(work.layer.shift, 0, kNothing, shift_);
    }
  }

  [[nodiscard]] DYT_INLINE float alpha(int i) const { return alpha_[kGeneral ? i : 0]; }

  DYT_INLINE float operator()(int i, float x) const {
    constexpr auto kGain = static_cast<float>(S::kGain);
    // Scaled copies of the arrays would take twice the registers.
    if constexpr (kGeneral) return MulAdd(alpha_[i], x, shift_[i]) * kGain;
    return MulAdd(alpha_[0] * kGain, x, shift_[0] * kGain);
  }

 private:
  float alpha_[kGeneral ? Pack::kWidth : 1];
  float shift_[kGeneral ? Pack::kWidth : 1];
};

}  // namespace dyt::DYT_TARGET
