// y = weight * squash(alpha * x + shift) + bias. The rules and the thread safety are those of
// layer.h; a broken rule throws std::invalid_argument before anything is written.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "dyt/base.hpp"
#include "dyt/layer.h"

namespace dyt {

// alpha, shift and their gradients are float, or double beside double activations.
template <Element T>
using Scalar = std::conditional_t<std::is_same_v<T, double>, double, float>;

// For a weight or a bias that differs by example, as in adaLN. See dyt_form. Its span starts at the
// first example's values, and its gradient has count x channels values.
struct Examples {
  std::int64_t count = 1;
  std::int64_t weight_stride = 0;
  std::int64_t bias_stride = 0;
};

// A view of a layer's parameters. An empty weight or bias is absent.
template <Element T = float>
struct Layer {
  Scalar<T> alpha = 0.5;
  std::span<const T> weight{};
  std::span<const T> bias{};
  Squash squash = Squash::tanh;
  Scalar<T> shift = 0;
  // Whether backward gives shift's gradient where it is 0, as a shift that is trained needs.
  // erf always does.
  bool learns_shift = false;
  // One value a channel, in the place of alpha or of shift.
  std::span<const T> alphas{};
  std::span<const T> shifts{};
  Examples examples{};
};

// backward fills in alpha and shift, and each span that is not empty.
template <Element T = float>
struct Gradients {
  Scalar<T> alpha = 0;
  std::span<T> weight{};
  std::span<T> bias{};
  Scalar<T> shift = 0;
  std::span<T> alphas{};
  std::span<T> shifts{};
};

namespace detail {

// `Parameters` is a Layer or a CudaLayer.
template <class Parameters>
dyt_form form_of(const Parameters& layer) {
  const Examples& examples = layer.examples;
  return {sizeof(dyt_form), !layer.alphas.empty(),  !layer.shifts.empty(),
          examples.count,   examples.weight_stride, examples.bias_stride};
}

}  // namespace detail

// Scratch memory for backward. Keep one a thread and reuse it.
class Workspace {
 public:
  explicit Workspace(std::int64_t channels)
      : memory_(dyt_backward_workspace_size(channels) / sizeof(double)) {}
  // For a layer with alphas, shifts or examples.
  template <Element T>
  Workspace(const Layer<T>& layer, std::int64_t channels) {
    const dyt_form form = detail::form_of(layer);
    memory_.resize(dyt_form_workspace_size(&form, channels) / sizeof(double));
  }
  [[nodiscard]] std::span<std::byte> bytes() { return std::as_writable_bytes(std::span(memory_)); }

 private:
  std::vector<double> memory_;
};

namespace detail {

// With a stride there are values for each example, and the span may go on past the last of them.
template <class T>
T* per_channel(std::span<T> values, const Shape& shape, const char* name, std::int64_t examples = 1,
               std::int64_t stride = 0) {
  if (values.empty()) return nullptr;
  const std::int64_t spare = std::ssize(values) - shape.channels;
  if (stride > 0 ? spare >= 0 && spare / stride >= examples - 1 : spare == 0) return values.data();
  const std::string each =
      stride > 0 ? " for each of " + std::to_string(examples) + " examples" : "";
  throw std::invalid_argument(std::string(name) + " has " + std::to_string(values.size()) +
                              " values, but there are " + std::to_string(shape.channels) +
                              " channels" + each);
}

// `alpha` and `shift` count unless the layer has alphas or shifts.
template <class Parameters>
dyt_layer view(const Parameters& layer, const Shape& shape, dyt_parameter alpha,
               dyt_parameter shift) {
  constexpr dyt_dtype kDtype = dtype_of<typename decltype(layer.weight)::value_type>;
  const auto [count, weight_stride, bias_stride] = layer.examples;
  if (!layer.alphas.empty()) alpha = {per_channel(layer.alphas, shape, "alphas"), kDtype};
  if (!layer.shifts.empty()) shift = {per_channel(layer.shifts, shape, "shifts"), kDtype};
  return {static_cast<dyt_squash>(layer.squash),
          alpha,
          {per_channel(layer.weight, shape, "weight", count, weight_stride), kDtype},
          {per_channel(layer.bias, shape, "bias", count, bias_stride), kDtype},
          shift};
}

template <Element T>
dyt_layer view(const Layer<T>& layer, const Shape& shape) {
  const bool shifted = layer.shift != 0 || layer.learns_shift || layer.squash == Squash::erf;
  return view(layer, shape, {&layer.alpha, dtype_of<Scalar<T>>},
              {shifted ? &layer.shift : nullptr, dtype_of<Scalar<T>>});
}

// `Targets` is a Gradients or a CudaGradients. `alpha` and `shift` are where the scalars' go.
template <class Targets>
dyt_gradients view(const Targets& gradients, const dyt_form& form, const Shape& shape, void* alpha,
                   void* shift) {
  const auto dense = [&](auto values, const char* name, std::int64_t stride = 0) -> void* {
    return per_channel(values, shape, name, form.examples, stride != 0 ? shape.channels : 0);
  };
  return {form.alpha_per_channel != 0 ? dense(gradients.alphas, "the gradient of alphas") : alpha,
          dense(gradients.weight, "the gradient of weight", form.weight_stride),
          dense(gradients.bias, "the gradient of bias", form.bias_stride),
          form.shift_per_channel != 0 ? dense(gradients.shifts, "the gradient of shifts") : shift};
}

}  // namespace detail

// y may be x itself.
template <Element T>
void forward(const Layer<T>& layer, const Shape& shape, Input x, Output y,
             const Executor* executor = nullptr) {
  const dyt_form form = detail::form_of(layer);
  const dyt_layer view = detail::view(layer, shape);
  check(dyt_form_forward(&form, &view, shape, x.view(shape, "x"), y.view(shape, "y"), executor));
}

// sum = x + residual and y = DyT(sum), in one pass. Each output may be x or residual itself.
template <Element T>
void add_forward(const Layer<T>& layer, const Shape& shape, Input x, Input residual, Output y,
                 Output sum, const Executor* executor = nullptr) {
  const dyt_form form = detail::form_of(layer);
  const dyt_layer view = detail::view(layer, shape);
  check(dyt_form_add_forward(&form, &view, shape, x.view(shape, "x"),
                             residual.view(shape, "residual"), y.view(shape, "y"),
                             sum.view(shape, "sum"), executor));
}

// y = DyT(x + residual), with no sum stored. y may be x or residual itself.
template <Element T>
void add_forward(const Layer<T>& layer, const Shape& shape, Input x, Input residual, Output y,
                 const Executor* executor = nullptr) {
  const dyt_form form = detail::form_of(layer);
  const dyt_layer view = detail::view(layer, shape);
  check(dyt_form_add_forward(&form, &view, shape, x.view(shape, "x"),
                             residual.view(shape, "residual"), y.view(shape, "y"), {}, executor));
}

template <Element T>
void backward(const Layer<T>& layer, const Shape& shape, Input x, Input dy, Output dx,
              Gradients<T>& gradients, Workspace& workspace, const Executor* executor = nullptr) {
  const dyt_form form = detail::form_of(layer);
  const dyt_layer view = detail::view(layer, shape);
  const dyt_gradients out = detail::view(gradients, form, shape, &gradients.alpha,
                                         view.shift.data != nullptr ? &gradients.shift : nullptr);
  check(dyt_form_backward(&form, &view, shape, x.view(shape, "x"), dy.view(shape, "dy"),
                          dx.view(shape, "dx"), &out, workspace.bytes().data(),
                          workspace.bytes().size(), executor));
}

inline std::string_view backend() { return dyt_backend(); }

// The back ends that this machine can run, fastest first.
inline std::vector<std::string> backends() {
  std::vector<std::string> names;
  while (const char* name = dyt_backend_at(static_cast<std::int32_t>(names.size()))) {
    names.emplace_back(name);
  }
  return names;
}

inline void set_backend(const std::string& name) { check(dyt_set_backend(name.c_str())); }

}  // namespace dyt
