// Part of torch.hpp: the layer's operands, their checks, and the layer as plain torch operations.
#pragma once

#include <ATen/ATen.h>
#include <ATen/TensorSubclassLikeUtils.h>

#include <cstddef>
#include <cstdint>
#include <optional>

#include "dyt/base.hpp"
#include "dyt/detail/channel_axes.hpp"

namespace dyt::detail::libtorch {

// An absent parameter is undefined.
struct Operands {
  at::Tensor x;
  at::Tensor alpha;
  at::Tensor weight;
  at::Tensor bias;
  at::Tensor shift;
};

struct Form {
  std::int64_t axes;  // how many weight and bias cover
  bool channels_first;
  Squash squash;

  [[nodiscard]] std::int64_t first_axis(const at::Tensor& x) const {
    return channels_first ? 1 : x.dim() - axes;
  }
  // Of a weight or a bias that has been checked.
  [[nodiscard]] bool is_per_example(const at::Tensor& values) const {
    return values.defined() && values.dim() > axes;
  }
};

inline std::optional<dyt_dtype> dtype_for(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kFloat:
      return DYT_FLOAT32;
    case at::kBFloat16:
      return DYT_BFLOAT16;
    case at::kHalf:
      return DYT_FLOAT16;
    case at::kDouble:
      return DYT_FLOAT64;
    default:
      return std::nullopt;
  }
}

// Kernels and plain torch operations alike would crash on released storage.
inline void check_storage(const char* name, const at::Tensor& value) {
  if (!value.defined() || at::isTensorSubclassLike(value) || !value.has_storage()) return;
  TORCH_CHECK(value.storage().nbytes() > 0 || value.numel() == 0, name, " has the shape ",
              value.sizes(), ", but its storage was released; gather or reload it first");
}

inline void check_storage(const Operands& in) {
  check_storage("x", in.x);
  check_storage("alpha", in.alpha);
  check_storage("weight", in.weight);
  check_storage("bias", in.bias);
  check_storage("shift", in.shift);
}

// Alpha and the shift are `inner`: they come before the squash.
inline void check_parameter(const char* name, const at::Tensor& value, const at::Tensor& x,
                            const ChannelAxes& axes, bool inner) {
  if (!value.defined()) return;
  TORCH_CHECK_VALUE(axes.is_per_channel(value.sizes()) ||
                        (inner ? value.numel() == 1 : axes.is_per_example(value.sizes())),
                    name, " must have the shape ", x.sizes().slice(axes.first, axes.count),
                    inner ? " or one value" : " or such values for each example", ", but has ",
                    value.sizes());
  TORCH_CHECK_VALUE(value.device() == x.device(), "x is on the device ", x.device(), ", but ", name,
                    " is on ", value.device(), "; move one with to()");
  const auto widens = [](const at::Tensor& a, const at::Tensor& b) {
    return (a.dtype() == at::kBFloat16 || a.dtype() == at::kHalf) && b.dtype() == at::kFloat;
  };
  TORCH_CHECK_TYPE(value.dtype() == x.dtype() || widens(x, value) || widens(value, x),
                   "x has the dtype ", x.scalar_type(), ", but ", name, " has ",
                   value.scalar_type(),
                   "; cast one with to() (only float32 and a 16-bit type mix)");
}

inline void check_operands(const Operands& in, const Form& form, at::IntArrayRef shape) {
  const at::Tensor& x = in.x;
  TORCH_CHECK_VALUE(x.defined() && in.alpha.defined(), x.defined() ? "alpha" : "x",
                    " is an undefined tensor");
  TORCH_CHECK_TYPE(dtype_for(x).has_value(),
                   "x must be float32, bfloat16, float16 or float64, but is ", x.scalar_type());
  TORCH_CHECK_TYPE(x.layout() == at::kStrided && !x.is_nested(),
                   "x must be dense, and neither sparse nor nested");
  const std::int64_t first = form.first_axis(x);
  TORCH_CHECK_VALUE(
      first >= 0 && first + form.axes <= x.dim() && x.sizes().slice(first, form.axes) == shape,
      "x must have the axes ", shape, form.channels_first ? " after its first" : " at its end",
      ", but has the shape ", x.sizes());
  const ChannelAxes axes{x.sizes(), static_cast<std::size_t>(first), shape.size()};
  check_parameter("alpha", in.alpha, x, axes, true);
  check_parameter("weight", in.weight, x, axes, false);
  check_parameter("bias", in.bias, x, axes, false);
  check_parameter("shift", in.shift, x, axes, true);
  check_storage(in);
}

inline at::Tensor squashed(const at::Tensor& u, Squash squash) {
  switch (squash) {
    case Squash::tanh:
      return u.tanh();
    case Squash::erf:
      return u.erf();
    case Squash::hardtanh:
      return at::hardtanh(u);
    case Squash::sigmoid:
      return u.sigmoid();
    case Squash::isru: {
      constexpr double kFar = 0x1p30;  // exactly 1 from here on; a larger square could overflow
      const at::Tensor near = u.clamp(-kFar, kFar);
      return near / (1 + near * near).sqrt();
    }
  }
  TORCH_CHECK_VALUE(false, "squash has the unknown value ", static_cast<dyt_squash>(squash));
}

// Like the kernels, this computes in float32 or wider, and rounds once to the dtype of x.
inline at::Tensor formula(const Operands& in, const Form& form) {
  const at::ScalarType real = at::promote_types(in.x.scalar_type(), at::kFloat);
  const auto per_channel = [&](const at::Tensor& values) {
    if (form.is_per_example(values)) return values.to(real);
    at::DimVector shape(values.sizes());
    shape.resize(in.x.dim() - form.first_axis(in.x), 1);
    return values.to(real).reshape(shape);
  };
  const auto inner = [&](const at::Tensor& values) {
    return values.numel() == 1 ? values.to(real).reshape({}) : per_channel(values);
  };
  at::Tensor u = in.x.to(real) * inner(in.alpha);
  if (in.shift.defined()) u = u + inner(in.shift);
  at::Tensor y = squashed(u, form.squash);
  if (in.weight.defined()) y = y * per_channel(in.weight);
  if (in.bias.defined()) y = y + per_channel(in.bias);
  return y.to(in.x.scalar_type());
}

}  // namespace dyt::detail::libtorch
