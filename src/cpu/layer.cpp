// The layer's C ABI: check everything, then call the driver.
#include "dyt/layer.h"

#include <algorithm>
#include <cinttypes>

#include "common/arguments.hpp"
#include "common/error.hpp"
#include "common/layer_arguments.hpp"
#include "cpu/driver.hpp"

namespace {

using namespace dyt::detail;

constexpr std::int64_t kMaxChannels = std::int64_t{1} << 40;

std::size_t workspace_needed(const dyt_form& form, const dyt_shape& shape) {
  if (shape.channels < 0 ||
      std::max<std::int64_t>(shape.channels, 1) > kMaxChannels / form.examples) {
    reject("backward takes at most 2^40 channels, over all examples, but got %" PRId64
           " x %" PRId64,
           form.examples, shape.channels);
  }
  return dyt::cpu::workspace_size(form, shape.channels);
}

// The stride of a single row means nothing, and may be anything.
template <class Tensor>
Tensor tidy(Tensor tensor, const dyt_shape& shape) {
  if (shape.rows <= 1) tensor.row_stride = 0;
  return tensor;
}

dyt::cpu::Call make_call(const dyt_form& form, const dyt_layer* layer, dyt_shape shape,
                         dyt_tensor x, dyt_tensor other, dyt_output out, dyt_output sum,
                         const dyt_executor* executor) {
  return {form,
          *layer,
          shape,
          tidy(x, shape),
          tidy(other, shape),
          tidy(out, shape),
          tidy(sum, shape),
          executor};
}

}  // namespace

dyt_status dyt_form_forward(const dyt_form* form, const dyt_layer* layer, dyt_shape shape,
                            dyt_tensor x, dyt_output y, const dyt_executor* executor) {
  return guarded([&] {
    const dyt_form whole = checked_form(form);
    check_executor(executor);
    check_forward(whole, layer, shape, x, y);
    dyt::cpu::forward(make_call(whole, layer, shape, x, {}, y, {}, executor));
  });
}

dyt_status dyt_form_add_forward(const dyt_form* form, const dyt_layer* layer, dyt_shape shape,
                                dyt_tensor x, dyt_tensor residual, dyt_output y, dyt_output sum,
                                const dyt_executor* executor) {
  return guarded([&] {
    const dyt_form whole = checked_form(form);
    check_executor(executor);
    check_add_forward(whole, layer, shape, x, residual, y, sum);
    dyt::cpu::forward(make_call(whole, layer, shape, x, residual, y, sum, executor));
  });
}

size_t dyt_form_workspace_size(const dyt_form* form, int64_t channels) {
  std::size_t size = 0;
  guarded([&] { size = workspace_needed(checked_form(form), {0, channels, 1}); });
  return size;
}

dyt_status dyt_form_backward(const dyt_form* form, const dyt_layer* layer, dyt_shape shape,
                             dyt_tensor x, dyt_tensor dy, dyt_output dx,
                             const dyt_gradients* gradients, void* workspace, size_t workspace_size,
                             const dyt_executor* executor) {
  return guarded([&] {
    const dyt_form whole = checked_form(form);
    check_executor(executor);
    check_backward(whole, layer, shape, x, dy, dx, gradients,
                   {workspace, workspace_size, workspace_needed});
    dyt::cpu::backward(make_call(whole, layer, shape, x, dy, dx, {}, executor), *gradients,
                       static_cast<double*>(workspace));
  });
}

dyt_status dyt_forward(const dyt_layer* layer, dyt_shape shape, dyt_tensor x, dyt_output y,
                       const dyt_executor* executor) {
  return dyt_form_forward(nullptr, layer, shape, x, y, executor);
}

dyt_status dyt_add_forward(const dyt_layer* layer, dyt_shape shape, dyt_tensor x,
                           dyt_tensor residual, dyt_output y, dyt_output sum,
                           const dyt_executor* executor) {
  return dyt_form_add_forward(nullptr, layer, shape, x, residual, y, sum, executor);
}

size_t dyt_backward_workspace_size(int64_t channels) {
  return dyt_form_workspace_size(nullptr, channels);
}

dyt_status dyt_backward(const dyt_layer* layer, dyt_shape shape, dyt_tensor x, dyt_tensor dy,
                        dyt_output dx, const dyt_gradients* gradients, void* workspace,
                        size_t workspace_size, const dyt_executor* executor) {
  return dyt_form_backward(nullptr, layer, shape, x, dy, dx, gradients, workspace, workspace_size,
                           executor);
}
