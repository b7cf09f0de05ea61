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
};

// backward fills in alpha and shift, and weight and bias unless they are empty.
template <Element T = float>
struct Gradients {
  Scalar<T> alpha = 0;
  std::span<T> weight{};
  std::span<T> bias{};
  Scalar<T> shift = 0;
};

// Scratch memory for backward. Keep one a thread and reuse it.
class Workspace {
 public:
  explicit Workspace(std::int64_t channels)
      : memory_(dyt_backward_workspace_size(channels) / sizeof(double)) {}
  [[nodiscard]] std::span<std::byte> bytes() { return std::as_writable_bytes(std::span(memory_)); }

 private:
  std::vector<double> memory_;
};

namespace detail {

template <class T>
T* per_channel(std::span<T> values, const Shape& shape, const char* name) {
  if (values.empty()) return nullptr;
  if (std::ssize(values) == shape.channels) return values.data();
  throw std::invalid_argument(std::string(name) + " has " + std::to_string(values.size()) +
                              " values, but there are " + std::to_string(shape.channels) +
                              " channels");
}

template <Element T>
dyt_layer view(const Layer<T>& layer, const Shape& shape) {
  const bool shifted = layer.shift != 0 || layer.learns_shift || layer.squash == Squash::erf;
  return {static_cast<dyt_squash>(layer.squash),
          {&layer.alpha, dtype_of<Scalar<T>>},
          {per_channel(layer.weight, shape, "weight"), dtype_of<T>},
          {per_channel(layer.bias, shape, "bias"), dtype_of<T>},
          {shifted ? &layer.shift : nullptr, dtype_of<Scalar<T>>}};
}

}  // namespace detail

// y may be x itself.
template <Element T>
void forward(const Layer<T>& layer, const Shape& shape, Input x, Output y,
             const Executor* executor = nullptr) {
  const dyt_layer view = detail::view(layer, shape);
  check(dyt_forward(&view, shape, x.view(shape, "x"), y.view(shape, "y"), executor));
}

// sum = x + residual and y = DyT(sum), in one pass. Each output may be x or residual itself.
template <Element T>
void add_forward(const Layer<T>& layer, const Shape& shape, Input x, Input residual, Output y,
                 Output sum, const Executor* executor = nullptr) {
  const dyt_layer view = detail::view(layer, shape);
  check(dyt_add_forward(&view, shape, x.view(shape, "x"), residual.view(shape, "residual"),
                        y.view(shape, "y"), sum.view(shape, "sum"), executor));
}

// y = DyT(x + residual), with no sum stored. y may be x or residual itself.
template <Element T>
void add_forward(const Layer<T>& layer, const Shape& shape, Input x, Input residual, Output y,
                 const Executor* executor = nullptr) {
  const dyt_layer view = detail::view(layer, shape);
  check(dyt_add_forward(&view, shape, x.view(shape, "x"), residual.view(shape, "residual"),
                        y.view(shape, "y"), {}, executor));
}

template <Element T>
void backward(const Layer<T>& layer, const Shape& shape, Input x, Input dy, Output dx,
              Gradients<T>& gradients, Workspace& workspace, const Executor* executor = nullptr) {
  const dyt_layer view = detail::view(layer, shape);
  const dyt_gradients out{&gradients.alpha,
                          detail::per_channel(gradients.weight, shape, "the gradient of weight"),
                          detail::per_channel(gradients.bias, shape, "the gradient of bias"),
                          view.shift.data != nullptr ? &gradients.shift : nullptr};
  check(dyt_backward(&view, shape, x.view(shape, "x"), dy.view(shape, "dy"), dx.view(shape, "dx"),
                     &out, workspace.bytes().data(), workspace.bytes().size(), executor));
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
