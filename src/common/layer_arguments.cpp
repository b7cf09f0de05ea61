#include "common/layer_arguments.hpp"

#include <array>
#include <cinttypes>
#include <initializer_list>

#include "common/arguments.hpp"
#include "common/element.hpp"
#include "common/error.hpp"

namespace dyt::detail {
namespace {

using Parameters = std::array<Extent, 4>;

// A parameter's values: a row of them for each example, or one row for all.
struct Values {
  dyt_shape shape;
  std::int64_t stride = 0;
};

Values inner_values(std::int32_t per_channel, const dyt_shape& shape) {
  return {{1, per_channel != 0 ? shape.channels : 1, 1}};
}

Values outer_values(const dyt_form& form, std::int64_t stride, const dyt_shape& shape) {
  return {{stride != 0 ? form.examples : 1, shape.channels, 1}, stride};
}

Extent check_parameter(const char* name, dyt_parameter parameter, const Values& values,
                       dyt_dtype x) {
  if (parameter.data == nullptr) return {name};
  const Extent extent =
      check_tensor(name, {parameter.data, values.stride, parameter.dtype}, values.shape);
  const auto widens = [](dyt_dtype a, dyt_dtype b) {
    return element_size(a) == 2 && b == DYT_FLOAT32;
  };
  if (parameter.dtype != x && !widens(x, parameter.dtype) && !widens(parameter.dtype, x)) {
    reject("%s is %s, but x is %s; only float32 and a 16-bit type mix", name,
           dyt_dtype_name(parameter.dtype), dyt_dtype_name(x));
  }
  return extent;
}

Parameters check_layer(const dyt_form& form, const dyt_layer* layer, const dyt_shape& shape,
                       dyt_dtype x) {
  if (layer == nullptr) reject("layer is NULL");
  check_squash(layer->squash);
  if (layer->alpha.data == nullptr) reject("alpha is NULL");
  check_examples(form, shape);
  return {
      check_parameter("alpha", layer->alpha, inner_values(form.alpha_per_channel, shape), x),
      check_parameter("weight", layer->weight, outer_values(form, form.weight_stride, shape), x),
      check_parameter("bias", layer->bias, outer_values(form, form.bias_stride, shape), x),
      check_parameter("shift", layer->shift, inner_values(form.shift_per_channel, shape), x)};
}

// What forward and backward both check first.
struct Checked {
  dyt_shape shape;
  dyt_dtype dtype;
  Extent x;
  Parameters parameters;

  Checked(const dyt_form& form, const dyt_layer* layer, const dyt_shape& sizes,
          const dyt_tensor& input)
      : shape(sizes), dtype(input.dtype) {
    check_shape(shape);
    x = check_tensor("x", input, shape);
    parameters = check_layer(form, layer, shape, dtype);
  }

  [[nodiscard]] Extent input(const char* name, const dyt_tensor& tensor) const {
    return with_dtype(check_tensor(name, tensor, shape), tensor.dtype);
  }
  [[nodiscard]] Extent output(const char* name, const dyt_output& tensor) const {
    return with_dtype(check_output(name, tensor, shape), tensor.dtype);
  }

  void spares_parameters(const Extent& written) const {
    for (const Extent& parameter : parameters) check_apart(written, parameter);
  }

  void in_place_or_apart(const Extent& written, std::initializer_list<Extent> inputs) const {
    spares_parameters(written);
    for (const Extent& read : inputs) {
      if (!same_place(written, read)) check_apart(written, read);
    }
  }

 private:
  [[nodiscard]] Extent with_dtype(const Extent& extent, dyt_dtype actual) const {
    if (actual == DYT_FLOAT64 || dtype == DYT_FLOAT64) {
      check_same_dtype(extent.name, actual, dtype, "float64 mixes with no other dtype");
    }
    return extent;
  }
};

Extent check_gradient(const char* name, void* data, dyt_parameter parameter, const Values& values) {
  if (data == nullptr) return {name};
  if (parameter.data == nullptr)
    reject("%s is asked for, but the layer lacks that parameter", name);
  return check_tensor(name, {data, values.shape.channels, parameter.dtype}, values.shape);
}

Extent check_workspace(const Scratch& workspace, const dyt_form& form, const dyt_shape& shape) {
  const std::size_t needed = workspace.needed(form, shape);
  if (workspace.size < needed) {
    reject("the workspace needs %zu bytes, but has %zu", needed, workspace.size);
  }
  return check_vector("the workspace", workspace.data, DYT_FLOAT64,
                      static_cast<std::int64_t>(needed / sizeof(double)));
}

}  // namespace

dyt_form checked_form(const dyt_form* given) {
  if (given == nullptr) return {sizeof(dyt_form), 0, 0, 1, 0, 0};
  dyt_form form = sized("form", given);
  if (form.examples < 0 || form.weight_stride < 0 || form.bias_stride < 0) {
    reject("the form's examples, weight_stride and bias_stride must be 0 or more, but are %" PRId64
           ", %" PRId64 " and %" PRId64,
           form.examples, form.weight_stride, form.bias_stride);
  }
  form.examples = std::max<std::int64_t>(form.examples, 1);
  return form;
}

void check_examples(const dyt_form& form, const dyt_shape& shape) {
  if (form.examples > 1 && shape.rows % form.examples != 0) {
    reject("%" PRId64 " rows do not divide into %" PRId64 " examples", shape.rows, form.examples);
  }
}

void check_same_dtype(const char* name, dyt_dtype actual, dyt_dtype x, const char* reason) {
  if (actual == x) return;
  reject("%s is %s, but x is %s; %s", name, dyt_dtype_name(actual), dyt_dtype_name(x), reason);
}

void check_forward(const dyt_form& form, const dyt_layer* layer, const dyt_shape& shape,
                   const dyt_tensor& x, const dyt_output& y) {
  const Checked call(form, layer, shape, x);
  call.in_place_or_apart(call.output("y", y), {call.x});
}

void check_add_forward(const dyt_form& form, const dyt_layer* layer, const dyt_shape& shape,
                       const dyt_tensor& x, const dyt_tensor& residual, const dyt_output& y,
                       const dyt_output& sum) {
  const Checked call(form, layer, shape, x);
  const Extent added = call.input("residual", residual);
  const Extent outputs[] = {call.output("y", y),
                            sum.data == nullptr ? Extent{"sum"} : call.output("sum", sum)};
  for (const Extent& output : outputs) call.in_place_or_apart(output, {call.x, added});
  check_apart(outputs[0], outputs[1]);
}

void check_backward(const dyt_form& form, const dyt_layer* layer, const dyt_shape& shape,
                    const dyt_tensor& x, const dyt_tensor& dy, const dyt_output& dx,
                    const dyt_gradients* gradients, const Scratch& workspace) {
  const Checked call(form, layer, shape, x);
  if (gradients == nullptr) reject("gradients is NULL");
  const Extent incoming = call.input("dy", dy);
  const Extent outputs[] = {call.output("dx", dx),
                            check_workspace(workspace, form, shape),
                            check_gradient("alpha's gradient", gradients->alpha, layer->alpha,
                                           inner_values(form.alpha_per_channel, shape)),
                            check_gradient("weight's gradient", gradients->weight, layer->weight,
                                           outer_values(form, form.weight_stride, shape)),
                            check_gradient("bias's gradient", gradients->bias, layer->bias,
                                           outer_values(form, form.bias_stride, shape)),
                            check_gradient("shift's gradient", gradients->shift, layer->shift,
                                           inner_values(form.shift_per_channel, shape))};
  check_same_dtype("dy", dy.dtype, x.dtype, "backward takes one dtype");
  check_same_dtype("dx", dx.dtype, x.dtype, "backward takes one dtype");
  for (const Extent& output : outputs) {
    call.spares_parameters(output);
    check_apart(output, call.x);
    check_apart(output, incoming);
    for (const Extent* earlier = outputs; earlier != &output; ++earlier) {
      check_apart(output, *earlier);
    }
  }
}

}  // namespace dyt::detail
