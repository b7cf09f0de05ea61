// dyt._core.layer. Its kernels return None for arguments that they cannot take as they are, and
// Python then either names the fault or uses the plain formula.
#include "dyt/layer.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "areas.hpp"
#include "dyt/cuda.h"
#include "dyt/detail/channel_axes.hpp"
#include "layout.hpp"
#include "node/borrowed.hpp"
#include "tensor.hpp"

namespace dyt::python {
namespace {

// Giving up the GIL and taking it back costs more than a smaller call does.
constexpr std::int64_t kReleaseGilFrom = 16384;
constexpr std::size_t kKeptWorkspace = std::size_t{9} << 17;

struct Arguments {
  View x;
  Axes axes;
  dyt_layer layer{};
  dyt_form form{sizeof(dyt_form), 0, 0, 1, 0, 0};

  // alpha or the shift: one value of any rank, or one a channel.
  bool take_inner(nb::handle tensor, dyt_parameter& parameter, std::int32_t& per_channel) const {
    if (tensor.is_none()) return true;
    const std::optional<View> found = try_read(tensor);
    if (!found || !take(*found, parameter) || !found->dense()) return false;
    const std::int64_t size = found->numel();
    per_channel = static_cast<std::int32_t>(size > 1);
    return size == 1 || (size > 1 && channels().is_per_channel(found->sizes));
  }

  // The weight or the bias: one value a channel, for all examples or for each.
  bool take_outer(nb::handle tensor, dyt_parameter& parameter, std::int64_t& stride) {
    if (tensor.is_none()) return true;
    const std::optional<View> found = try_read(tensor);
    if (!found || !take(*found, parameter)) return false;
    if (channels().is_per_channel(found->sizes)) return found->dense();
    if (!channels().is_per_example(found->sizes)) return false;
    const std::optional<std::int64_t> step = detail::example_stride(found->sizes, found->strides);
    stride = step.value_or(0);
    if (stride != 0) form.examples = x.sizes[0];
    return step.has_value();
  }

  [[nodiscard]] detail::ChannelAxes channels() const {
    return {x.sizes, axes.first(x), axes.count};
  }

  bool take(const View& found, dyt_parameter& parameter) const {
    const auto widens = [](dyt_dtype a, dyt_dtype b) {
      return (a == DYT_BFLOAT16 || a == DYT_FLOAT16) && b == DYT_FLOAT32;
    };
    parameter = {found.data, found.dtype};
    return found.gpu == x.gpu &&
           (found.dtype == x.dtype || widens(x.dtype, found.dtype) || widens(found.dtype, x.dtype));
  }

  [[nodiscard]] std::optional<View> like_x(nb::handle tensor) const {
    const std::optional<View> found = try_read(tensor);
    const bool same = found && found->gpu == x.gpu && found->dtype == x.dtype &&
                      std::ranges::equal(found->sizes, x.sizes);
    return same ? found : std::nullopt;
  }
};

// `form` is (normalized_shape, channels_first, squash).
std::optional<Arguments> parse(nb::handle x, nb::handle alpha, nb::handle weight, nb::handle bias,
                               nb::handle shift, const nb::tuple& form) {
  const std::optional<View> input = try_read(x);
  if (!input || alpha.is_none()) return std::nullopt;
  if (input->gpu && input->dtype == DYT_FLOAT64) return std::nullopt;
  const auto shape = nb::cast<nb::tuple>(form[0]);
  Arguments parsed{*input, {shape.size(), nb::cast<bool>(form[1])}};
  if (!parsed.axes.fit(*input)) return std::nullopt;

  const auto sizes = input->sizes.subspan(parsed.axes.first(*input), shape.size());
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
    if (nb::cast<std::int64_t>(shape[axis]) != sizes[axis]) return std::nullopt;
  }
  dyt_layer& layer = parsed.layer;
  layer.squash = squash_named(form[2]);
  const bool taken = parsed.take_inner(alpha, layer.alpha, parsed.form.alpha_per_channel) &&
                     parsed.take_outer(weight, layer.weight, parsed.form.weight_stride) &&
                     parsed.take_outer(bias, layer.bias, parsed.form.bias_stride) &&
                     parsed.take_inner(shift, layer.shift, parsed.form.shift_per_channel);
  return taken ? std::optional(parsed) : std::nullopt;
}

// The two kernels differ in their last argument alone: an executor, or a stream.
template <auto kOnCpu, auto kOnGpu, class... Tensors>
void run(const Arguments& call, const dyt_shape& shape, const Tensors&... tensors) {
  // This needs the GIL.
  const dyt_cuda_stream stream = call.x.gpu ? torch_stream(*call.x.gpu) : dyt_cuda_stream{};
  std::optional<nb::gil_scoped_release> released;
  if (shape.rows * shape.channels * shape.inner >= kReleaseGilFrom) released.emplace();
  check(call.x.gpu ? kOnGpu(&call.form, &call.layer, shape, tensors..., stream)
                   : kOnCpu(&call.form, &call.layer, shape, tensors..., torch_executor()));
}

nb::object forward(nb::handle x, nb::handle alpha, nb::handle weight, nb::handle bias,
                   nb::handle shift, const nb::tuple& form) {
  const std::optional<Arguments> call = parse(x, alpha, weight, bias, shift, form);
  if (!call) return nb::none();
  const Layout layout(call->x, call->axes);
  const Operand input = layout.read(x, call->x);
  dyt_output output;
  nb::object y = layout.allocate(x, call->x, output);
  run<dyt_form_forward, dyt_cuda_form_forward>(*call, layout.shape(), input.tensor, output);
  return y;
}

nb::object add_forward(nb::handle residual, nb::handle x, nb::handle alpha, nb::handle weight,
                       nb::handle bias, nb::handle shift, const nb::tuple& form) {
  const std::optional<Arguments> call = parse(x, alpha, weight, bias, shift, form);
  const std::optional<View> added = call ? call->like_x(residual) : std::nullopt;
  if (!added) return nb::none();
  const Layout layout(call->x, call->axes);
  const Operand first = layout.read(x, call->x);
  const Operand second = layout.read(residual, *added);
  dyt_output outputs[2];
  const nb::object y = layout.allocate(x, call->x, outputs[0]);
  const nb::object sum = layout.allocate(x, call->x, outputs[1]);
  run<dyt_form_add_forward, dyt_cuda_form_add_forward>(*call, layout.shape(), first.tensor,
                                                       second.tensor, outputs[0], outputs[1]);
  return nb::make_tuple(y, sum);
}

nb::object gradient_like(nb::handle parameter, void*& data) {
  if (parameter.is_none()) return nb::none();
  const View view = view_on_any_device(parameter, "a parameter");
  nb::object gradient = view.dense() ? empty_like(parameter, view)
                                     : parameter.attr("new_empty")(parameter.attr("shape"));
  data = view_on_any_device(gradient, "a gradient").data;
  return gradient;
}

// Backward's workspace.
class Scratch {
 public:
  void* data = nullptr;
  std::size_t size = 0;

  Scratch(nb::handle x, const Arguments& call, const dyt_shape& shape) {
    const View& view = call.x;
    if (view.gpu) {
      // The kernels are still queued when this is freed. PyTorch's allocator hands it only to
      // later work on the same stream, and in a capture it stays in the graph's own pool.
      size = dyt_cuda_form_workspace_size(&call.form, shape);
      tensor_ = x.attr("new_empty")(size / view.element_size());
      data = view_on_any_device(tensor_, "the workspace").data;
      return;
    }
    // A megabyte that came and went with each call would make malloc give pages back and fault
    // them in again. Only a very wide layer, or a large batch in adaLN, needs more. That is not
    // kept.
    thread_local std::vector<double> kept(kKeptWorkspace / sizeof(double));
    size = dyt_form_workspace_size(&call.form, shape.channels);
    if (size > kKeptWorkspace) wide_ = std::make_unique_for_overwrite<std::byte[]>(size);
    data = wide_ ? static_cast<void*>(wide_.get()) : kept.data();
  }

 private:
  nb::object tensor_;
  std::unique_ptr<std::byte[]> wide_;
};

nb::object backward(nb::handle dy, nb::handle x, nb::handle alpha, nb::handle weight,
                    nb::handle bias, nb::handle shift, const nb::tuple& form) {
  const std::optional<Arguments> call = parse(x, alpha, weight, bias, shift, form);
  const std::optional<View> incoming = call ? call->like_x(dy) : std::nullopt;
  if (!incoming) return nb::none();
  const Layout layout(call->x, call->axes);
  const Operand input = layout.read(x, call->x);
  const Operand gradient = layout.read(dy, *incoming);
  dyt_output dx;
  dyt_gradients out{};
  nb::object result =
      nb::make_tuple(layout.allocate(x, call->x, dx), gradient_like(alpha, out.alpha),
                     gradient_like(weight, out.weight), gradient_like(bias, out.bias),
                     gradient_like(shift, out.shift));
  const Scratch workspace(x, *call, layout.shape());
  run<dyt_form_backward, dyt_cuda_form_backward>(*call, layout.shape(), input.tensor,
                                                 gradient.tensor, dx, &out, workspace.data,
                                                 workspace.size);
  return result;
}

}  // namespace

void bind_layer(nb::module_ module) {
  const auto any = nb::arg().none();
  module.def("forward", forward, any, any, any, any, any, nb::arg());
  module.def("add_forward", add_forward, any, any, any, any, any, any, nb::arg());
  module.def("backward", backward, any, any, any, any, any, any, nb::arg());
  module.def("backend", backend);
  module.def("backends", backends);
  module.def("set_backend", set_backend);
  module.def("cuda_architectures", [] {
    const char* names = dyt_cuda_architectures();
    return names != nullptr ? names : "";
  });
  module.def("borrowed", [] {
    static constexpr Borrowed functions{
        dyt_form_forward,       dyt_form_backward,      dyt_form_workspace_size,
        dyt_cuda_form_forward,  dyt_cuda_form_backward, dyt_cuda_form_workspace_size,
        dyt_cuda_architectures, dyt_squash_name,        dyt_last_error};
    return nb::capsule(&functions, kBorrowedName);
  });
  module.def("set_huge_pages", set_huge_pages);
}

}  // namespace dyt::python
