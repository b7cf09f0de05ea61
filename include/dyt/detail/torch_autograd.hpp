// Part of torch.hpp: chooses between the kernels and the formula, and ties the kernels into
// autograd.
#pragma once

#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include <cstdint>
#include <optional>

#include "dyt/detail/torch_formula.hpp"
#include "dyt/detail/torch_kernels.hpp"

namespace dyt::detail::libtorch {

template <class Change>
Operands each(const Operands& in, Change change) {
  const auto one = [&](const at::Tensor& tensor) {
    return tensor.defined() ? at::Tensor(change(tensor)) : tensor;
  };
  return {one(in.x), one(in.alpha), one(in.weight), one(in.bias), one(in.shift)};
}

// Gradients that can be differentiated again.
inline Operands formula_backward(const Operands& saved, const Form& form, const at::Tensor& dy) {
  const bool differentiable = at::GradMode::is_enabled();
  const at::AutoGradMode recording(true);
  torch::autograd::variable_list wanted;
  // An alias for each, so that a tensor that stands in two places is not counted twice.
  const Operands in = each(saved, [&](const at::Tensor& tensor) {
    return tensor.requires_grad() ? wanted.emplace_back(tensor.view_as(tensor)) : tensor;
  });
  if (wanted.empty()) return {};
  const torch::autograd::variable_list found =
      torch::autograd::grad({formula(in, form)}, wanted, {dy}, std::nullopt, differentiable);
  auto next = found.begin();
  return each(in, [&](const at::Tensor& tensor) {
    return tensor.requires_grad() ? *next++ : at::Tensor();
  });
}

// One integer, since each entry that a node saves costs it an allocation.
inline std::int64_t packed(const Form& form) {
  const auto squash = static_cast<std::int64_t>(form.squash);
  return (form.axes * DYT_SQUASH_COUNT + squash) * 2 + (form.channels_first ? 1 : 0);
}
inline Form unpacked(std::int64_t code) {
  return {code / 2 / DYT_SQUASH_COUNT, code % 2 == 1,
          static_cast<Squash>(code / 2 % DYT_SQUASH_COUNT)};
}

struct DyTFunction : torch::autograd::Function<DyTFunction> {
  // Autograd takes an undefined tensor only inside an optional.
  using Optional = std::optional<at::Tensor>;

  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& x,
                            const at::Tensor& alpha, const Optional& weight, const Optional& bias,
                            const Optional& shift, const Form& form) {
    const Operands in{x, alpha, *weight, *bias, *shift};
    context->save_for_backward({in.x, in.alpha, in.weight, in.bias, in.shift});
    context->saved_data["form"] = packed(form);
    return Kernels(in, form).forward();
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& incoming) {
    const torch::autograd::variable_list saved = context->get_saved_variables();
    const Operands in{saved[0], saved[1], saved[2], saved[3], saved[4]};
    const Form form = unpacked(context->saved_data["form"].toInt());
    const at::Tensor& dy = incoming[0];
    check_storage(in);
    check_storage("the incoming gradient", dy);
    // Grad mode is on here only for a double backward. A hook may have changed what was saved.
    const Operands out = !at::GradMode::is_enabled() && is_plain(dy) && has_kernel(in)
                             ? Kernels(readable(in, form), form).backward(dy.contiguous())
                             : formula_backward(in, form, dy);
    return {out.x, out.alpha, out.weight, out.bias, out.shift, at::Tensor()};
  }
};

// The result is contiguous, except that an image in channels_last memory format stays in it.
inline at::Tensor apply(const Operands& given, const Form& form) {
  if (form.channels_first && form.axes == 1 && !given.x.is_contiguous()) {
    Operands moved = given;
    moved.x = given.x.movedim(1, -1);
    if (moved.x.is_contiguous()) {
      for (at::Tensor* values : {&moved.weight, &moved.bias}) {
        if (form.is_per_example(*values)) *values = values->movedim(1, -1);
      }
      return apply(moved, {1, false, form.squash}).movedim(-1, 1);
    }
  }
  if (!has_kernel(given)) return formula(given, form).contiguous();
  const Operands in = readable(given, form);
  if (!at::GradMode::is_enabled()) return Kernels(in, form).forward();
  using Optional = DyTFunction::Optional;
  return DyTFunction::apply(in.x, in.alpha, Optional(in.weight), Optional(in.bias),
                            Optional(in.shift), form);
}

}  // namespace dyt::detail::libtorch
