// The rules of layer.h, which hold on every device. No check reads what a tensor points to.
#pragma once

#include <cstddef>

#include "dyt/layer.h"

namespace dyt::detail {

struct Scratch {
  void* data;
  std::size_t size;
  // The bytes that the device needs for a checked form and shape: a multiple of 8.
  std::size_t (*needed)(const dyt_form& form, const dyt_shape& shape);
};

// The form with every member that this release knows, and at least one example.
dyt_form checked_form(const dyt_form* given);

constexpr bool is_per_channel(const dyt_form& form) {
  return form.alpha_per_channel != 0 || form.shift_per_channel != 0;
}

// Both dtypes are known ones.
void check_same_dtype(const char* name, dyt_dtype actual, dyt_dtype x, const char* reason);

// These take a form that has been checked.
void check_examples(const dyt_form& form, const dyt_shape& shape);
void check_forward(const dyt_form& form, const dyt_layer* layer, const dyt_shape& shape,
                   const dyt_tensor& x, const dyt_output& y);
void check_add_forward(const dyt_form& form, const dyt_layer* layer, const dyt_shape& shape,
                       const dyt_tensor& x, const dyt_tensor& residual, const dyt_output& y,
                       const dyt_output& sum);
void check_backward(const dyt_form& form, const dyt_layer* layer, const dyt_shape& shape,
                    const dyt_tensor& x, const dyt_tensor& dy, const dyt_output& dx,
                    const dyt_gradients* gradients, const Scratch& workspace);

}  // namespace dyt::detail
