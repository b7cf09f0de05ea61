// The first stage of backward writes dx, and each task's sums. totals.cuh adds those up. Every sum
// has a fixed order and no block waits for another, so nothing is atomic.
#pragma once

#include <cstdint>

#include "cuda/task.cuh"

namespace dyt::DYT_TARGET {

template <int kWidth>
struct ThreadSums {
  float alpha = 0;
  float shift = 0;
  float weight[kWidth] = {};
  float bias[kWidth] = {};
};

DYT_INLINE float strided_sum(const float* values, int step, int end) {
  float total = 0;
  for (int i = 0; i < end; i += step) total += values[i];
  return total;
}

// Adds up the threads of a block, and writes the task's partial sums.
template <int kWidth>
DYT_INLINE void write_partials(const Work& work, const Task& task, const ThreadSums<kWidth>& own) {
  enum { kAlpha, kShift, kWeight, kBias, kKinds };
  constexpr int kGroups = 8;
  __shared__ float of_column[2][kThreads * kWidth];
  __shared__ float of_thread[kKinds][kThreads];
  __shared__ float of_group[kKinds][kGroups];

  const Tiling& tiling = work.tiling;
  const cuda::Partials& to = work.partials;
  const auto thread = static_cast<int>(threadIdx.y * blockDim.x + threadIdx.x);
  float weight = 0;
  float bias = 0;
  DYT_UNROLL
  for (int i = 0; i < kWidth; ++i) {
    weight += of_column[0][thread * kWidth + i] = own.weight[i];
    bias += of_column[1][thread * kWidth + i] = own.bias[i];
  }
  of_thread[kAlpha][thread] = own.alpha;
  of_thread[kShift][thread] = own.shift;
  of_thread[kWeight][thread] = weight;
  of_thread[kBias][thread] = bias;
  __syncthreads();

  const auto span = static_cast<int>(blockDim.x) * kWidth;
  const std::int64_t first = task.tile * span;
  if (!tiling.channels_first) {
    DYT_KEEP_ROLLED
    for (int i = thread; i < span && first + i < tiling.columns; i += kThreads) {
      weight = bias = 0;
      DYT_KEEP_ROLLED
      for (int above = i; above < kThreads * kWidth; above += span) {
        weight += of_column[0][above];
        bias += of_column[1][above];
      }
      const std::int64_t at = task.chunk * tiling.columns + first + i;
      if (to.weight != nullptr) to.weight[at] = weight;
      if (to.bias != nullptr) to.bias[at] = bias;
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
  const auto write = [&](float* partials, int kind) {
    if (partials != nullptr) partials[at] = strided_sum(of_group[kind], 1, kGroups);
  };
  write(to.alpha, kAlpha);
  write(to.shift, kShift);
  if (tiling.channels_first) {
    write(to.weight, kWeight);
    write(to.bias, kBias);
  }
}

// Room for six blocks is 80 registers. Left to choose, ptxas spills a few bytes to fit more.
template <class S, class Pack>
__global__ void __launch_bounds__(kThreads, 6) backward(const Work work) {
  constexpr int kWidth = Pack::kWidth;
  for_each_task(work.tiling, [&](const Task& task) {
    const Strip<Pack> strip(work.tiling, task);
    ThreadSums<kWidth> sums;
    if (strip.exists()) {
      Walk<Pack, true> walk(work, task, strip.offset());
      const Argument<S> argument(work.layer);
      float weight[kWidth];
      strip.read(work.layer.weight, 1, weight);
      walk.each_row([&](std::int64_t row, Pack x, Pack dy) {
        // Short sums, added up a row at a time, lose less to rounding than one long one.
        float of_alpha = kNothing;
        float of_shift = kNothing;
        float dx[kWidth];
        DYT_UNROLL
        for (int i = 0; i < kWidth; ++i) {
          const float u = argument(x[i]);
          const float t = S::value(FloatTag(), u);
          const float du = dy[i] * weight[i] * S::slope(FloatTag(), u, t);
          dx[i] = argument.alpha * du;
          of_alpha = MulAdd(du, x[i], of_alpha);
          of_shift += du;
          sums.weight[i] = MulAdd(dy[i], t, sums.weight[i]);
          sums.bias[i] += dy[i];
        }
        sums.alpha += of_alpha;
        sums.shift += of_shift;
        store(Pack::round(dx), work.out, row, strip.offset());
      });
    }
    write_partials(work, task, sums);
  });
}

}  // namespace dyt::DYT_TARGET
