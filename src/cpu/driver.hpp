// The one loop driver: it cuts a checked call into blocks, and hands them to the kernels.
#pragma once

#include <cstddef>
#include <cstdint>

#include "dyt/layer.h"

namespace dyt::cpu {

struct Call {
  dyt_form form;
  dyt_layer layer;
  dyt_shape shape;
  dyt_tensor x;
  dyt_tensor other;  // the residual, or dy
  dyt_output out;    // y, or dx
  dyt_output sum;    // x + residual, if it is wanted
  const dyt_executor* executor;
};

void forward(const Call& call);
void backward(const Call& call, const dyt_gradients& gradients, double* workspace);
std::size_t workspace_size(const dyt_form& form, std::int64_t channels);

}  // namespace dyt::cpu
