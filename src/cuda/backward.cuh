// The first stage of backward writes dx, and each task's sums. totals.cuh adds those up. Every sum
// has a fixed order and no block waits for another, so nothing is atomic.
#pragma once

#include <cstdint>

#include "cuda/task.cuh"

namespace dyt::DYT_TARGET {

enum Kind { kWeight, kBias, kAlpha, kShift, kKinds };

template <int kWidth, bool kGeneral>
struct ThreadSums {
  // The kinds before this one are kept for each column, and the rest for all the columns together.
  static constexpr int kByColumn = kGeneral ? kKinds : kAlpha;

  float columns[kByColumn][kWidth] = {};
  float together[kKinds] = {};
};

DYT_INLINE float strided_sum(const float* values, int step, int end) {
  float total = 0;
  for (int i = 0; i < end; i += step) total += values[i];
  return total;
}

// Adds up the threads of a block, and writes the task's partial sums.
template <int kWidth, bool kGeneral>
DYT_INLINE void write_partials(const Work& work, const Task& task,
                               ThreadSums<kWidth, kGeneral> own) {
  constexpr int kByColumn = ThreadSums<kWidth, kGeneral>::kByColumn;
  constexpr int kGroups = 8;
  __shared__ float of_column[kByColumn][kThreads * kWidth];
  __shared__ float of_thread[kKinds][kThreads];
  __shared__ float of_group[kKinds][kGroups];

  const Tiling& tiling = work.tiling;
  float* const to[] = {work.partials.weight, work.partials.bias, work.partials.alpha,
                       work.partials.shift};
  // Whether the block leaves a sum for each column, and not one for the task.
  const bool across = !tiling.channels_first;
  const bool by_column[] = {across, across, kGeneral && across && work.form.alpha_per_channel != 0,
                            kGeneral && across && work.form.shift_per_channel != 0};
  const auto thread = static_cast<int>(threadIdx.y * blockDim.x + threadIdx.x);
  DYT_UNROLL
  for (int kind = 0; kind < kByColumn; ++kind) {
    DYT_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      own.together[kind] += of_column[kind][thread * kWidth + i] = own.columns[kind][i];
    }
  }
  DYT_UNROLL
  for (int kind = 0; kind < kKinds; ++kind) of_thread[kind][thread] = own.together[kind];
  __syncthreads();

  const auto span = static_cast<int>(blockDim.x) * kWidth;
  const std::int64_t first = task.tile * span;
  DYT_KEEP_ROLLED
  for (int i = thread; across && i < span && first + i < tiling.columns; i += kThreads) {
    float totals[kByColumn] = {};
    DYT_KEEP_ROLLED
    for (int above = i; above < kThreads * kWidth; above += span) {
      DYT_UNROLL
      for (int kind = 0; kind < kByColumn; ++kind) totals[kind] += of_column[kind][above];
    }
    const std::int64_t at = task.chunk * tiling.columns + first + i;
    DYT_UNROLL
    for (int kind = 0; kind < kByColumn; ++kind) {
      if (by_column[kind] && to[kind] != nullptr) to[kind][at] = totals[kind];
    }
  }
  if (thread < kKinds * kGroups) {
    const int kind = thread / kGroups;
    const int group = thread % kGroups;
    of_group[kind][group] = strided_sum(of_thread[kind] + group, kGroups, kThreads);
  }
  // This also keeps the next task from overwriting what is still being read.
  __syncthreads();

  if (thread != 0) return;
  const std::int64_t at = (task.chunk * tiling.tiles + task.tile) * tiling.planes + task.plane;
  DYT_UNROLL
  for (int kind = 0; kind < kKinds; ++kind) {
    if (by_column[kind] || to[kind] == nullptr) continue;
    to[kind][at] = strided_sum(of_group[kind], 1, kGroups);
  }
}

// Room for six blocks is 80 registers, and for four 128. Left to choose, ptxas spills a few bytes
// to fit more.
template <class S, class Pack, bool kGeneral>
__global__ void __launch_bounds__(kThreads, kGeneral ? 4 : 6) backward(const Work work) {
  constexpr int kWidth = Pack::kWidth;
  for_each_task(work.tiling, [&](const Task& task) {
    const Strip<Pack> strip(work.tiling, task);
    ThreadSums<kWidth, kGeneral> sums;
    if (strip.exists()) {
      const Rows<kGeneral> rows(work.tiling, task);
      Walk<Pack, true> walk(work, rows.top, rows.count, strip.offset());
      const Argument<S, Pack, kGeneral> argument(work, strip);
      float weight[kWidth];
      strip.read(work.layer.weight, rows.example * work.form.weight_stride, 1, weight);
      walk.each_row([&](std::int64_t row, Pack x, Pack dy) {
        // Short sums, added up a row at a time, lose less to rounding than one long one.
        float of_alpha = kNothing;
        float of_shift = kNothing;
        float dx[kWidth];
        DYT_UNROLL
        for (int i = 0; i < kWidth; ++i) {
          const float u = argument(i, x[i]);
          const float t = S::value(FloatTag(), u);
          const float du = dy[i] * weight[i] * S::slope(FloatTag(), u, t);
          dx[i] = argument.alpha(i) * du;
          if constexpr (kGeneral) {
            sums.columns[kAlpha][i] = MulAdd(du, x[i], sums.columns[kAlpha][i]);
            sums.columns[kShift][i] += du;
          } else {
            of_alpha = MulAdd(du, x[i], of_alpha);
            of_shift += du;
          }
          sums.columns[kWeight][i] = MulAdd(dy[i], t, sums.columns[kWeight][i]);
          sums.columns[kBias][i] += dy[i];
        }
        sums.together[kAlpha] += of_alpha;
        sums.together[kShift] += of_shift;
        store(Pack::round(dx), work.out, row, strip.offset());
      });
    }
    write_partials(work, task, sums);
  });
}

}  // namespace dyt::DYT_TARGET
