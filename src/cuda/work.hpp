// What the kernels are given: the seam between host code and the one file that nvcc compiles.
#pragma once

#include <cstdint>

#include "cuda/geometry.hpp"
#include "dyt/layer.h"

namespace dyt::cuda {

enum Operation { kForward, kAddForward, kBackward };

// The first stage's sums: [part][channel] for a parameter with a value a channel, and [task] for a
// scalar. A null one is not wanted.
struct Partials {
  float* alpha;
  float* weight;
  float* bias;
  float* shift;
};

struct Work {
  dyt_layer layer;
  Tiling tiling;
  dyt_tensor x;
  dyt_tensor other;  // the residual, or dy
  dyt_output out;    // y, or dx
  dyt_output sum;    // x + residual
  Partials partials;
  dyt_form form;
};

// The second stage: each gradient is the sum of the rows of a matrix of partial sums. One with
// values for each example has a matrix for each, and they lie one after another.
struct Totals {
  static constexpr int kMaxLanes = 16;

  struct Gradient {
    const float* partials;
    std::int64_t examples;
    std::int64_t parts;
    std::int64_t columns;
    int lanes;
    dyt_dtype dtype;
    void* out;
  } gradients[4];
  unsigned count;
};

template <class Argument>
using Kernel = void (*)(Argument);

Kernel<Work> kernel_for(Operation operation, const Work& work);
Kernel<Totals> totals_kernel();

}  // namespace dyt::cuda
