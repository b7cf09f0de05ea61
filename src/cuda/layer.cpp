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

std::size_t device_workspace(const dyt_shape& shape) {
  check_size(shape);
  return dyt_cuda_workspace_size(shape);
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
Work plan(const dyt_layer& layer, const dyt_shape& shape, std::int64_t wanted_tasks, dyt_tensor x,
          dyt_tensor other, dyt_output out, dyt_output sum, dyt_cuda_stream stream) {
  check_size(shape);
  if (x.dtype == DYT_FLOAT64) reject("x is float64, but CUDA takes float32, bfloat16 and float16");
  if (stream.device < 0) reject("the device must be 0 or more, but is %d", stream.device);
  Work work{layer, {}, x, other, out, sum, {}};
  work.tiling = tile(shape, width_of(work, shape), wanted_tasks);
  return work;
}

void run(Operation operation, const Work& work, dyt_cuda_stream stream) {
  if (tasks_of(work.tiling) > 0) launch(operation, work, stream);
}

void backward(Work work, std::int64_t channels, const dyt_gradients& gradients, float* workspace,
              dyt_cuda_stream stream) {
  Totals totals{};
  std::int64_t blocks = 0;
  // Gives a gradient its share of the workspace, and its place in the second stage.
  const auto reserve = [&](void* out, dyt_dtype dtype, std::int64_t parts, std::int64_t columns) {
    float* partials = out != nullptr && columns > 0 ? workspace : nullptr;
    if (partials == nullptr) return partials;
    const int lanes = threads_for(columns, Totals::kMaxLanes);
    totals.gradients[totals.count++] = {partials, parts, columns, lanes, dtype, out};
    blocks = std::max(blocks, ceil_div(columns, lanes));
    workspace += parts * columns;
    return partials;
  };
  const dyt_layer& layer = work.layer;
  const std::int64_t parts = parts_of(work.tiling);
  const std::int64_t tasks = tasks_of(work.tiling);
  work.partials.weight = reserve(gradients.weight, layer.weight.dtype, parts, channels);
  work.partials.bias = reserve(gradients.bias, layer.bias.dtype, parts, channels);
  work.partials.alpha = reserve(gradients.alpha, layer.alpha.dtype, tasks, 1);
  work.partials.shift = reserve(gradients.shift, layer.shift.dtype, tasks, 1);
  run(kBackward, work, stream);
  // An empty input comes here too: its gradients are sums of no parts.
  if (totals.count > 0) launch(totals, grid_of(blocks, 1, totals.count, kThreads), stream);
}

}  // namespace
}  // namespace dyt::cuda

using namespace dyt::cuda;
using namespace dyt::detail;

dyt_status dyt_cuda_forward(const dyt_layer* layer, dyt_shape shape, dyt_tensor x, dyt_output y,
                            dyt_cuda_stream stream) {
  return guarded([&] {
    check_forward(layer, shape, x, y);
    check_same_dtype("y", y.dtype, x.dtype, kOneDtype);
    run(kForward, plan(*layer, shape, kForwardTasks, x, {}, y, {}, stream), stream);
  });
}

dyt_status dyt_cuda_add_forward(const dyt_layer* layer, dyt_shape shape, dyt_tensor x,
                                dyt_tensor residual, dyt_output y, dyt_output sum,
                                dyt_cuda_stream stream) {
  return guarded([&] {
    check_add_forward(layer, shape, x, residual, y, sum);
    check_same_dtype("residual", residual.dtype, x.dtype, kOneDtype);
    check_same_dtype("y", y.dtype, x.dtype, kOneDtype);
    if (sum.data != nullptr) {
      check_same_dtype("sum", sum.dtype, x.dtype, kOneDtype);
    } else if (shape.rows > 0 && shape.channels > 0) {
      reject("sum is NULL; only the CPU's call can leave it out");
    }
    run(kAddForward, plan(*layer, shape, kForwardTasks, x, residual, y, sum, stream), stream);
  });
}

size_t dyt_cuda_workspace_size(dyt_shape shape) {
  return supported(shape) ? workspace_floats(shape) * sizeof(float) : 0;
}

dyt_status dyt_cuda_backward(const dyt_layer* layer, dyt_shape shape, dyt_tensor x, dyt_tensor dy,
                             dyt_output dx, const dyt_gradients* gradients, void* workspace,
                             size_t workspace_size, dyt_cuda_stream stream) {
  return guarded([&] {
    check_backward(layer, shape, x, dy, dx, gradients,
                   {workspace, workspace_size, device_workspace});
    backward(plan(*layer, shape, kBackwardTasks, x, dy, dx, {}, stream), shape.channels, *gradients,
             static_cast<float*>(workspace), stream);
  });
}
