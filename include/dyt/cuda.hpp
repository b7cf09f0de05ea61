// forward, add_forward and backward on a CUDA stream. The rules are those of cuda.h: a broken one
// throws std::invalid_argument, and a refused launch std::runtime_error.
#pragma once

#include <cstddef>
#include <span>

#include "dyt/cuda.h"
#include "dyt/layer.hpp"

namespace dyt {

using CudaStream = dyt_cuda_stream;

// Like Layer, but all in device memory, so that a training step never waits to read alpha.
template <Element T = float>
struct CudaLayer {
  const float* alpha = nullptr;
  std::span<const T> weight{};
  std::span<const T> bias{};
  Squash squash = Squash::tanh;
  const float* shift = nullptr;  // optional
  std::span<const T> alphas{};
  std::span<const T> shifts{};
  Examples examples{};
};

// Where gradients go in device memory. A null or empty one is skipped.
template <Element T = float>
struct CudaGradients {
  float* alpha = nullptr;
  std::span<T> weight{};
  std::span<T> bias{};
  float* shift = nullptr;
  std::span<T> alphas{};
  std::span<T> shifts{};
};

namespace detail {

template <Element T>
dyt_layer view(const CudaLayer<T>& layer, const Shape& shape) {
  return view(layer, shape, {layer.alpha, DYT_FLOAT32}, {layer.shift, DYT_FLOAT32});
}

}  // namespace detail

template <Element T>
void forward(const CudaLayer<T>& layer, const Shape& shape, Input x, Output y, CudaStream stream) {
  const dyt_form form = detail::form_of(layer);
  const dyt_layer view = detail::view(layer, shape);
  check(dyt_cuda_form_forward(&form, &view, shape, x.view(shape, "x"), y.view(shape, "y"), stream));
}

template <Element T>
void add_forward(const CudaLayer<T>& layer, const Shape& shape, Input x, Input residual, Output y,
                 Output sum, CudaStream stream) {
  const dyt_form form = detail::form_of(layer);
  const dyt_layer view = detail::view(layer, shape);
  check(dyt_cuda_form_add_forward(&form, &view, shape, x.view(shape, "x"),
                                  residual.view(shape, "residual"), y.view(shape, "y"),
                                  sum.view(shape, "sum"), stream));
}

inline std::size_t cuda_workspace_size(const Shape& shape) {
  return dyt_cuda_workspace_size(shape);
}

// For a layer with alphas, shifts or examples.
template <Element T>
std::size_t cuda_workspace_size(const CudaLayer<T>& layer, const Shape& shape) {
  const dyt_form form = detail::form_of(layer);
  return dyt_cuda_form_workspace_size(&form, shape);
}

template <Element T>
void backward(const CudaLayer<T>& layer, const Shape& shape, Input x, Input dy, Output dx,
              const CudaGradients<T>& gradients, std::span<std::byte> workspace,
              CudaStream stream) {
  const dyt_form form = detail::form_of(layer);
  const dyt_layer view = detail::view(layer, shape);
  const dyt_gradients out = detail::view(gradients, form, shape, gradients.alpha, gradients.shift);
  check(dyt_cuda_form_backward(&form, &view, shape, x.view(shape, "x"), dy.view(shape, "dy"),
                               dx.view(shape, "dx"), &out, workspace.data(), workspace.size(),
                               stream));
}

}  // namespace dyt
