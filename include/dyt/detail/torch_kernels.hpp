// Part of torch.hpp: the kernels, on tensors that `readable` has prepared.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/TracerMode.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/accumulate.h>
#include <torch/csrc/stable/c/shim.h>

#include <cstddef>
#include <cstdint>
#include <vector>

#include "dyt/cuda.h"
#include "dyt/detail/torch_formula.hpp"

namespace dyt::detail::libtorch {

// at::parallel_for is serial in a program compiled without OpenMP. This is compiled into libtorch.
inline constexpr dyt_executor kATenThreads{
    [](void*, std::int64_t count, dyt_task task, void* closure) {
      return torch_parallel_for(0, count, 1, task, closure);
    },
    nullptr};

// From 2.11, libtorch gives a stream's handle without CUDA's headers.
template <class Stream>
concept HasHandle = requires(Stream stream) {
  stream.native_handle();
};

template <class Stream>
void* handle_of([[maybe_unused]] const Stream& stream) {
  if constexpr (HasHandle<Stream>) return stream.native_handle();
  return nullptr;
}

inline dyt_cuda_stream current_stream(const at::Tensor& x) {
  const c10::impl::VirtualGuardImpl cuda(at::kCUDA);
  return {x.device().index(), handle_of(cuda.getStream(x.device()))};
}

// Whether its memory holds its values, and no transform has to see the operations on it.
inline bool is_plain(const at::Tensor& tensor) {
  return !tensor.defined() || !(at::isTensorSubclassLike(tensor) || tensor.is_neg() ||
                                tensor._is_zerotensor() || tensor._fw_grad(0).defined());
}

inline bool has_kernel(const Operands& in) {
  const bool on_gpu = in.x.is_cuda() && HasHandle<c10::Stream> && in.x.dtype() != at::kDouble &&
                      dyt_cuda_architectures() != nullptr;
  const bool watched =
      at::tracer::impl::is_dispatch_enabled() ||
      c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode);
  return (in.x.is_cpu() || on_gpu) && !watched && in.alpha.numel() > 0 && is_plain(in.x) &&
         is_plain(in.alpha) && is_plain(in.weight) && is_plain(in.bias) && is_plain(in.shift);
}

// All contiguous, except that there may be gaps between the examples of a weight or a bias.
inline Operands readable(const Operands& in, const Form& form) {
  const auto dense = [](const at::Tensor& tensor) {
    return tensor.defined() ? tensor.contiguous() : tensor;
  };
  const auto outer = [&](const at::Tensor& tensor) {
    const bool in_place =
        form.is_per_example(tensor) && example_stride(tensor.sizes(), tensor.strides());
    return in_place ? tensor : dense(tensor);
  };
  return {dense(in.x), dense(in.alpha), outer(in.weight), outer(in.bias), dense(in.shift)};
}

class Kernels {
 public:
  Kernels(const Operands& in, const Form& form)
      : in_(in),
        layer_{static_cast<dyt_squash>(form.squash), parameter(in.alpha), parameter(in.weight),
               parameter(in.bias), parameter(in.shift)} {
    const at::IntArrayRef sizes = in.x.sizes();
    const std::int64_t first = form.first_axis(in.x);
    shape_ = Shape{c10::multiply_integers(sizes.slice(0, first)),
                   c10::multiply_integers(sizes.slice(first, form.axes)),
                   c10::multiply_integers(sizes.slice(first + form.axes))};
    const auto stride = [&](const at::Tensor& values) -> std::int64_t {
      if (!form.is_per_example(values) || values.size(0) <= 1) return 0;
      form_.examples = values.size(0);
      return values.stride(0);
    };
    form_.alpha_per_channel = static_cast<int>(in.alpha.numel() > 1);
    form_.shift_per_channel = static_cast<int>(in.shift.defined() && in.shift.numel() > 1);
    form_.weight_stride = stride(in.weight);
    form_.bias_stride = stride(in.bias);
  }

  [[nodiscard]] at::Tensor forward() const {
    const at::Tensor& x = in_.x;
    at::Tensor y = blank(x);
    succeed(
        x.is_cuda()
            ? dyt_cuda_form_forward(&form_, &layer_, shape_, read(x), write(y), current_stream(x))
            : dyt_form_forward(&form_, &layer_, shape_, read(x), write(y), &kATenThreads));
    return y;
  }

  // The gradient of each operand.
  [[nodiscard]] Operands backward(const at::Tensor& dy) const {
    const at::Tensor& x = in_.x;
    Operands out{blank(x), blank(in_.alpha), blank(in_.weight), blank(in_.bias), blank(in_.shift)};
    const dyt_gradients gradients{memory(out.alpha), memory(out.weight), memory(out.bias),
                                  memory(out.shift)};
    if (x.is_cuda()) {
      // The kernels are still queued when this is freed, but only this stream can get it next.
      const std::size_t size = dyt_cuda_form_workspace_size(&form_, shape_);
      const at::Tensor workspace = x.new_empty({static_cast<std::int64_t>(size)}, at::kByte);
      succeed(dyt_cuda_form_backward(&form_, &layer_, shape_, read(x), read(dy), write(out.x),
                                     &gradients, memory(workspace), size, current_stream(x)));
    } else {
      // Kept, since a megabyte that came and went with each call would be faulted in each time.
      thread_local std::vector<double> workspace;
      const std::size_t size = dyt_form_workspace_size(&form_, shape_.channels);
      if (workspace.size() * sizeof(double) < size) workspace.resize(size / sizeof(double));
      succeed(dyt_form_backward(&form_, &layer_, shape_, read(x), read(dy), write(out.x),
                                &gradients, workspace.data(), size, &kATenThreads));
    }
    return out;
  }

 private:
  static void succeed(dyt_status status) { TORCH_CHECK(status == DYT_OK, dyt_last_error()); }

  static at::Tensor blank(const at::Tensor& like) {
    if (!like.defined()) return {};
    // The dispatcher would double the time that this takes.
    if (like.is_cpu()) return at::detail::empty_cpu(like.sizes(), like.scalar_type());
    return like.new_empty(like.sizes());
  }
  static void* memory(const at::Tensor& tensor) {
    return tensor.defined() ? tensor.mutable_data_ptr() : nullptr;
  }
  static dyt_parameter parameter(const at::Tensor& tensor) {
    if (!tensor.defined()) return {};
    return {tensor.const_data_ptr(), dtype_for(tensor).value()};
  }
  [[nodiscard]] dyt_tensor read(const at::Tensor& tensor) const {
    return {tensor.const_data_ptr(), shape_.channels * shape_.inner, dtype_for(tensor).value()};
  }
  [[nodiscard]] dyt_output write(const at::Tensor& tensor) const {
    return {memory(tensor), shape_.channels * shape_.inner, dtype_for(tensor).value()};
  }

  const Operands& in_;
  dyt_form form_{sizeof(dyt_form), 0, 0, 1, 0, 0};
  dyt_layer layer_;
  dyt_shape shape_{};
};

}  // namespace dyt::detail::libtorch
