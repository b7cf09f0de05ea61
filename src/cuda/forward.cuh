#pragma once

#include <cstdint>

#include "cuda/task.cuh"

namespace dyt::DYT_TARGET {

// y = weight * S(alpha * x + shift) + bias, or with kAdd the same of x + residual.
template <class S, class Pack, bool kAdd>
__global__ void __launch_bounds__(kThreads) forward(const Work work) {
  constexpr int kWidth = Pack::kWidth;
  for_each_task(work.tiling, [&](const Task& task) {
    const Strip<Pack> strip(work.tiling, task);
    if (!strip.exists()) return;
    Walk<Pack, kAdd> walk(work, task, strip.offset());
    const Argument<S> argument(work.layer);
    float weight[kWidth];
    float bias[kWidth];
    strip.read(work.layer.weight, 1, weight);
    strip.read(work.layer.bias, kNothing, bias);

    walk.each_row([&](std::int64_t row, Pack x, Pack residual) {
      float values[kWidth];
      if (kAdd) {
        DYT_UNROLL
        for (int i = 0; i < kWidth; ++i) values[i] = x[i] + residual[i];
        x = Pack::round(values);  // y is the DyT of the sum as it was rounded
        store(x, work.sum, row, strip.offset());
      }
      DYT_UNROLL
      for (int i = 0; i < kWidth; ++i) {
        values[i] = MulAdd(weight[i], S::value(FloatTag(), argument(x[i])), bias[i]);
      }
      store(Pack::round(values), work.out, row, strip.offset());
    });
  });
}

}  // namespace dyt::DYT_TARGET
