// The second stage of backward: the tasks' partial sums, added in double and rounded to a gradient.
#pragma once

#include <cstdint>

#include "cuda/task.cuh"

namespace dyt::DYT_TARGET {

// A block takes a few columns at a time, and shares their parts among its threads.
DYT_INLINE void add_up(const cuda::Totals::Gradient& gradient, std::int64_t example) {
  constexpr int kGroups = cuda::Totals::kMaxLanes;
  __shared__ double of_thread[kThreads];
  __shared__ double of_group[kGroups];
  const float* partials = gradient.partials + example * gradient.parts * gradient.columns;
  const int lanes = gradient.lanes;
  const int depth = kThreads / lanes;
  const auto thread = static_cast<int>(threadIdx.x);

  for (std::int64_t tile = blockIdx.x; tile * lanes < gradient.columns; tile += gridDim.x) {
    const std::int64_t column = tile * lanes + thread % lanes;
    const bool exists = column < gradient.columns;
    double total = 0;
    constexpr int kBatch = 16;  // loads in flight
    for (std::int64_t first = thread / lanes; exists && first < gradient.parts;
         first += std::int64_t{kBatch} * depth) {
      float batch[kBatch];
      DYT_UNROLL
      for (int k = 0; k < kBatch; ++k) {
        const std::int64_t part = first + std::int64_t{k} * depth;
        batch[k] = part < gradient.parts ? partials[part * gradient.columns + column] : 0;
      }
      DYT_UNROLL
      for (const float value : batch) total += value;
    }
    of_thread[thread] = total;
    __syncthreads();

    // In two steps, or for alpha one thread would add up the whole block.
    if (thread < kGroups) {
      DYT_UNROLL
      for (int below = kGroups; below < kThreads; below += kGroups) {
        total += of_thread[thread + below];
      }
      of_group[thread] = total;
    }
    __syncthreads();

    if (exists && thread < lanes) {
      for (int below = thread + lanes; below < kGroups; below += lanes) total += of_group[below];
      const float value[] = {static_cast<float>(total)};
      with_format(gradient.dtype, [&](auto one) {
        static_cast<decltype(one)*>(gradient.out)[example * gradient.columns + column] =
            decltype(one)::round(value);
      });
    }
  }
}

// Without __grid_constant__, indexing the argument could copy it to local memory.
static __global__ void __launch_bounds__(kThreads)
    totals(const __grid_constant__ cuda::Totals all) {
  for (unsigned i = blockIdx.z; i < all.count; i += gridDim.z) {
    for (std::int64_t example = blockIdx.y; example < all.gradients[i].examples;
         example += gridDim.y) {
      add_up(all.gradients[i], example);
    }
  }
}

}  // namespace dyt::DYT_TARGET
