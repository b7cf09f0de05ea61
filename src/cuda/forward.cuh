#pragma once

#include <cstdint>

#include "cuda/task.cuh"

namespace dyt::DYT_TARGET {

// y = weight * S(alpha * x + shift) + bias, or with kAdd the same of x + residual.
// Left to choose, with 0, ptxas spills a few bytes of the general kernels to fit more blocks.
template <class S, class Pack, bool kAdd, bool kGeneral>
__global__ void __launch_bounds__(kThreads, kGeneral ? 4 : 0) forward(const Work work) {
  constexpr int kWidth = Pack::kWidth;
  for_each_task(work.tiling, [&](const Task& task) {
    const Strip<Pack> strip(work.tiling, task);
    if (!strip.exists()) return;
    const Rows<kGeneral> rows(work.tiling, task);
    Walk<Pack, kAdd> walk(work, rows.top, rows.count, strip.offset());
    const Argument<S, Pack, kGeneral> argument(work, strip);
    float weight[kWidth];
    float bias[kWidth];
    strip.read(work.layer.weight, rows.example * work.form.weight_stride, 1, weight);
    strip.read(work.layer.bias, rows.example * work.form.bias_stride, kNothing, bias);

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
        values[i] = MulAdd(weight[i], S::value(FloatTag(), argument(i, x[i])), bias[i]);
      }
      store(Pack::round(values), work.out, row, strip.offset());
    });
  });
}

}  // namespace dyt::DYT_TARGET
