// The contenders of interfaces.py that are called from C++. Each runs `depth` layers in a row.
#include <dyt/layer.h>
#include <torch/library.h>

#include <dyt/torch.hpp>

namespace {

using at::Tensor;

Tensor through_libtorch(const Tensor& x, const Tensor& alpha, const Tensor& weight,
                        const Tensor& bias, const std::optional<Tensor>& shift,
                        std::int64_t depth) {
  static dyt::DyT layer(1);
  layer->options.normalized_shape({x.size(-1)});
  layer->alpha = alpha;
  layer->shift = shift.value_or(Tensor());
  Tensor y = x;
  for (std::int64_t i = 0; i < depth; ++i) y = layer->modulated(y, weight, bias);
  return y;
}

Tensor through_c(const Tensor& x, const Tensor& alpha, const Tensor& weight, const Tensor& bias,
                 const std::optional<Tensor>& shift, std::int64_t depth) {
  const auto floats = [](const Tensor& t) {
    return dyt_parameter{t.const_data_ptr(), DYT_FLOAT32};
  };
  const std::int32_t per_channel = alpha.numel() > 1 ? 1 : 0;
  const std::int64_t width = x.size(-1);
  const std::int64_t stride = weight.dim() > 1 ? weight.stride(0) : 0;
  const dyt_form form{sizeof form, per_channel, per_channel, stride != 0 ? x.size(0) : 1,
                      stride,      stride};
  const dyt_layer layer{DYT_TANH, floats(alpha), floats(weight), floats(bias),
                        shift ? floats(*shift) : dyt_parameter{}};
  Tensor outputs[]{at::empty_like(x), at::empty_like(x)};
  const void* input = x.const_data_ptr();
  for (std::int64_t i = 0; i < depth; ++i) {
    void* output = outputs[i % 2].data_ptr();
    dyt::check(dyt_form_forward(&form, &layer, {x.numel() / width, width, 1},
                                {input, width, DYT_FLOAT32}, {output, width, DYT_FLOAT32},
                                nullptr));
    input = output;
  }
  return outputs[(depth - 1) % 2];
}

Tensor through_norms(const Tensor& x, const Tensor& weight, const Tensor& bias,
                     std::int64_t depth) {
  Tensor y = x;
  for (std::int64_t i = 0; i < depth; ++i) {
    y = weight.dim() > 1 ? at::addcmul(bias, at::layer_norm(y, x.size(-1)), weight)
                         : at::layer_norm(y, x.size(-1), weight, bias);
  }
  return y;
}

}  // namespace

TORCH_LIBRARY(dyt_interfaces, library) {
  library.def("libtorch", through_libtorch).def("c", through_c).def("norm", through_norms);
}
