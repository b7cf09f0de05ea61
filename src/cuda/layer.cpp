// The layer's C ABI on a GPU: check everything, plan the work, then launch it.
#include <algorithm>
#include <cinttypes>

#include "common/element.hpp"
#include "common/error.hpp"
#include "common/layer_arguments.hpp"
#include "cuda/launch.hpp"

namespace dyt::cuda {
namespace {

using detail::reject;

constexpr const char* kOneDtype = "only the CPU's calls mix dtypes";

bool supported(const dyt_shape& shape) {
  std::int64_t size = 0;
  return shape.rows >= 0 && shape.channels >= 0 && shape.inner >= 0 &&
         shape.channels <= kMaxElements &&
         !__builtin_mul_overflow(shape.channels, shape.inner, &size) &&
         !__builtin_mul_overflow(shape.rows, size, &size) && size <= kMaxElements;
}

void check_size(const dyt_shape& shape) {
  if (supported(shape)) return;
  reject("CUDA takes at most 2^40 elements or channels, but the shape is %" PRId64 " x %" PRId64
         " x %" PRId64,
         shape.rows, shape.channels, shape.inner);
}

std::size_t device_workspace(const dyt_form& form, const dyt_shape& shape) {
  check_size(shape);
  detail::check_examples(form, shape);
  return workspace_floats(shape, form.examples, detail::is_per_channel(form)) * sizeof(float);
}

// Columns a thread: 16 bytes of them if every such access would be whole and aligned, or else one.
int width_of(const Work& work, const dyt_shape& shape) {
  const auto wide = static_cast<int>(kWideBytes / detail::element_size(work.x.dtype));
  const auto aligned = [&](const auto& tensor) {
    return reinterpret_cast<std::uintptr_t>(tensor.data) % kWideBytes == 0 &&
           (shape.rows <= 1 || tensor.row_stride % wide == 0);
  };
  const bool fits = columns_of(shape) % wide == 0 && aligned(work.x) && aligned(work.other) &&
                    aligned(work.out) && aligned(work.sum);
  return fits ? wide : 1;
}

// Takes arguments that pass the rules of every device.
Work plan(const dyt_form& form, const dyt_layer& layer, const dyt_shape& shape,
          std::int64_t wanted_tasks, dyt_tensor x, dyt_tensor other, dyt_output out, dyt_output sum,
          dyt_cuda_stream stream) {
  check_size(shape);
  if (x.dtype == DYT_FLOAT64) reject("x is float64, but CUDA takes float32, bfloat16 and float16");
  if (stream.device < 0) reject("the device must be 0 or more, but is %d", stream.device);
  Work work{layer, {}, x, other, out, sum, {}, form};
  work.tiling = tile(shape, width_of(work, shape), wanted_tasks, form.examples);
  return work;
}

void run(Operation operation, const Work& work, dyt_cuda_stream stream) {
  if (tasks_of(work.tiling) > 0) launch(operation, work, stream);
}

void backward(Work work, std::int64_t channels, const dyt_gradients& gradients, float* workspace,
              dyt_cuda_stream stream) {
  const dyt_form& form = work.form;
  Totals totals{};
  std::int64_t blocks = 0;
  // Gives a gradient its share of the workspace, and its place in the second stage.
  const auto reserve = [&](void* out, dyt_dtype dtype, bool per_channel, std::int64_t stride) {
    const std::int64_t columns = per_channel ? channels : 1;
    float* partials = out != nullptr && columns > 0 ? workspace : nullptr;
    if (partials == nullptr) return partials;
    const std::int64_t parts = per_channel ? parts_of(work.tiling) : tasks_of(work.tiling);
    const std::int64_t examples = stride != 0 ? form.examples : 1;
    const int lanes = threads_for(columns, Totals::kMaxLanes);
    totals.gradients[totals.count++] = {partials, examples, parts / examples, columns, lanes,
                                        dtype,    out};
    blocks = std::max(blocks, ceil_div(columns, lanes));
    workspace += parts * columns;
    return partials;
  };
  const dyt_layer& layer = work.layer;
  work.partials.weight = reserve(gradients.weight, layer.weight.dtype, true, form.weight_stride);
  work.partials.bias = reserve(gradients.bias, layer.bias.dtype, true, form.bias_stride);
  work.partials.alpha = reserve(gradients.alpha, layer.alpha.dtype, form.alpha_per_channel != 0, 0);
  work.partials.shift = reserve(gradients.shift, layer.shift.dtype, form.shift_per_channel != 0, 0);
  run(kBackward, work, stream);
  // An empty input comes here too: its gradients are sums of no parts.
  if (totals.count > 0)
    launch(totals, grid_of(blocks, form.examples, totals.count, kThreads), stream);
}

}  // namespace
}  // namespace dyt::cuda

using namespace dyt::cuda;
using namespace dyt::detail;

dyt_status dyt_cuda_form_forward(const dyt_form* form, const dyt_layer* layer, dyt_shape shape,
                                 dyt_tensor x, dyt_output y, dyt_cuda_stream stream) {
  return guarded([&] {
    const dyt_form whole = checked_form(form);
    check_forward(whole, layer, shape, x, y);
    check_same_dtype("y", y.dtype, x.dtype, kOneDtype);
    run(kForward, plan(whole, *layer, shape, kForwardTasks, x, {}, y, {}, stream), stream);
  });
}

dyt_status dyt_cuda_form_add_forward(const dyt_form* form, const dyt_layer* layer, dyt_shape shape,
                                     dyt_tensor x, dyt_tensor residual, dyt_output y,
                                     dyt_output sum, dyt_cuda_stream stream) {
  return guarded([&] {
    const dyt_form whole = checked_form(form);
    check_add_forward(whole, layer, shape, x, residual, y, sum);
    check_same_dtype("residual", residual.dtype, x.dtype, kOneDtype);
    check_same_dtype("y", y.dtype, x.dtype, kOneDtype);
    if (sum.data != nullptr) {
      check_same_dtype("sum", sum.dtype, x.dtype, kOneDtype);
    } else if (shape.rows > 0 && shape.channels > 0) {
      reject("sum is NULL; only the CPU's call can leave it out");
    }
    run(kAddForward, plan(whole, *layer, shape, kForwardTasks, x, residual, y, sum, stream),
        stream);
  });
}

size_t dyt_cuda_form_workspace_size(const dyt_form* form, dyt_shape shape) {
  std::size_t size = 0;
  guarded([&] { size = device_workspace(checked_form(form), shape); });
  return size;
}

dyt_status dyt_cuda_form_backward(const dyt_form* form, const dyt_layer* layer, dyt_shape shape,
                                  dyt_tensor x, dyt_tensor dy, dyt_output dx,
                                  const dyt_gradients* gradients, void* workspace,
                                  size_t workspace_size, dyt_cuda_stream stream) {
  return guarded([&] {
    const dyt_form whole = checked_form(form);
    check_backward(whole, layer, shape, x, dy, dx, gradients,
                   {workspace, workspace_size, device_workspace});
    backward(plan(whole, *layer, shape, kBackwardTasks, x, dy, dx, {}, stream), shape.channels,
             *gradients, static_cast<float*>(workspace), stream);
  });
}

dyt_status dyt_cuda_forward(const dyt_layer* layer, dyt_shape shape, dyt_tensor x, dyt_output y,
                            dyt_cuda_stream stream) {
  return dyt_cuda_form_forward(nullptr, layer, shape, x, y, stream);
}

dyt_status dyt_cuda_add_forward(const dyt_layer* layer, dyt_shape shape, dyt_tensor x,
                                dyt_tensor residual, dyt_output y, dyt_output sum,
                                dyt_cuda_stream stream) {
  return dyt_cuda_form_add_forward(nullptr, layer, shape, x, residual, y, sum, stream);
}

size_t dyt_cuda_workspace_size(dyt_shape shape) {
  return dyt_cuda_form_workspace_size(nullptr, shape);
}

dyt_status dyt_cuda_backward(const dyt_layer* layer, dyt_shape shape, dyt_tensor x, dyt_tensor dy,
                             dyt_output dx, const dyt_gradients* gradients, void* workspace,
                             size_t workspace_size, dyt_cuda_stream stream) {
  return dyt_cuda_form_backward(nullptr, layer, shape, x, dy, dx, gradients, workspace,
                                workspace_size, stream);
}
