// The layer in float64 on the CPU, by other identities than the formula's, and checks against it.
#pragma once

#include <torch/csrc/autograd/autograd.h>

#include <dyt/torch.hpp>
#include <string>
#include <vector>

#define EXPECT(condition) TORCH_CHECK(condition, "line ", __LINE__, ": " #condition)

namespace oracle {

using torch::Tensor;
using Tensors = std::vector<Tensor>;

inline Tensor wide(const Tensor& tensor) { return tensor.to(at::kCPU, at::kDouble); }

inline Tensor squash(const Tensor& u, dyt::Squash which) {
  switch (which) {
    case dyt::Squash::tanh:
      return 2 * (2 * u).sigmoid() - 1;
    case dyt::Squash::erf:
      return 1 - u.erfc();
    case dyt::Squash::hardtanh:
      return u.where(u.abs() < 1, u.sign());
    case dyt::Squash::sigmoid:
      return 0.5 + 0.5 * (u / 2).tanh();
    case dyt::Squash::isru:
      return u.atan().sin();
  }
  return {};
}

// Differentiable with respect to x and to the layer's own parameters.
inline Tensor exact(const dyt::DyT& layer, const Tensor& x) {
  const auto axes = std::ssize(layer->options.normalized_shape());
  const auto get = [&](const Tensor& parameter, double absent) {
    if (!parameter.defined()) return torch::scalar_tensor(absent, at::kDouble);
    Tensor values = wide(parameter);
    for (auto i = 1 + axes; layer->options.channels_first() && i < x.dim(); ++i) {
      values = values.unsqueeze(-1);
    }
    return values;
  };
  const Tensor u = get(layer->alpha, 0) * wide(x) + get(layer->shift, 0);
  return get(layer->weight, 1) * squash(u, layer->options.squash()) + get(layer->bias, 0);
}

// Rounding to the dtype on both sides, and the arithmetic's error on terms of size `scale`.
inline void expect_near(const char* what, const Tensor& found, const Tensor& wanted, double scale) {
  const at::ScalarType dtype = found.scalar_type();
  const double step = dtype == at::kBFloat16 ? 0x1p-7 : dtype == at::kHalf ? 0x1p-10 : 0;
  const double error = dtype == at::kDouble ? 1e-14 : 2e-6;
  EXPECT(found.sizes() == wanted.sizes());
  TORCH_CHECK(wide(found).allclose(wide(wanted), step + error, error * scale), what, " in ", dtype,
              " is off by ", (wide(found) - wide(wanted)).abs().max().item<double>());
}

inline dyt::DyT random_layer(const dyt::DyTOptions& options, const at::TensorOptions& kind) {
  dyt::DyT layer(options);
  layer->to(kind.device(), kind.dtype().toScalarType());
  for (const Tensor& parameter : layer->parameters()) parameter.detach().normal_();
  layer->alpha.detach().fill_(0.625);
  if (options.per_channel()) layer->alpha.detach().uniform_(0.2, 0.8);
  return layer;
}

inline Tensors inputs_of(const dyt::DyT& layer, const Tensor& x) {
  Tensors inputs;
  if (x.requires_grad()) inputs.push_back(x);
  for (const Tensor& parameter : layer->parameters()) {
    if (parameter.requires_grad()) inputs.push_back(parameter);
  }
  return inputs;
}

// The output and every gradient agree with float64. Returns the output.
inline Tensor expect_matches(dyt::DyT layer, const Tensor& given, const Tensor& dy) {
  const Tensor x = given.detach().requires_grad_();
  const Tensor dy_before = dy.clone();
  Tensor y = layer(x);
  const Tensor right = exact(layer, x);
  EXPECT(y.dtype() == x.dtype() && y.device() == x.device());
  // The bfloat16 forward pass has a cheaper tanh.
  expect_near("y", y, right, x.dtype() == at::kBFloat16 ? 160 : 4);

  const Tensors inputs = inputs_of(layer, x);
  const Tensors found = torch::autograd::grad({y}, inputs, {dy});
  const Tensors wanted = torch::autograd::grad({right}, inputs, {wide(dy)});
  EXPECT(dy.equal(dy_before));
  expect_near("dx", found[0], wanted[0], 8);
  const auto terms = (wide(dy).abs() * (1 + wide(x).abs())).sum().item<double>();
  for (std::size_t i = 1; i < inputs.size(); ++i) {
    const auto count = static_cast<double>(std::max<std::int64_t>(inputs[i].numel(), 1));
    expect_near("a parameter's gradient", found[i], wanted[i], terms / count);
  }
  return y;
}

inline Tensor expect_matches(const dyt::DyT& layer, const Tensor& x) {
  return expect_matches(layer, x, torch::randn(x.sizes(), x.options()));
}

template <class Call>
void expect_error(const std::string& words, Call call) {
  std::string message = "no error";
  try {
    call();
  } catch (const c10::Error& error) {
    message = error.what_without_backtrace();
  }
  TORCH_CHECK(message.find(words) != std::string::npos, "expected ", words, ", got: ", message);
}

}  // namespace oracle
