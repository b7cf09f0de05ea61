// DyT as a module of libtorch, 2.10 or later. This is header only: the library never links to
// torch.
//
// Every error is a c10::Error. Many threads may call forward on one module at once, while none
// changes its parameters.
#pragma once

#include <torch/arg.h>
#include <torch/nn/cloneable.h>
#include <torch/nn/pimpl.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <ostream>
#include <utility>
#include <vector>

#include "dyt/base.hpp"
#include "dyt/detail/torch_autograd.hpp"

namespace dyt {

// The arguments of Python's dyt.DyT, as in DyTOptions(768).init_alpha(0.8).bias(false).
struct DyTOptions {
  DyTOptions(std::int64_t channels) : normalized_shape_{channels} {}
  DyTOptions(std::initializer_list<std::int64_t> shape) : normalized_shape_(shape) {}
  DyTOptions(std::vector<std::int64_t> shape) : normalized_shape_(std::move(shape)) {}

  // The axes that weight and bias cover.
  TORCH_ARG(std::vector<std::int64_t>, normalized_shape);
  TORCH_ARG(double, init_alpha) = 0.5;
  // A layer without a weight keeps any value but 1 as the constant `gain`, a buffer.
  TORCH_ARG(double, init_weight) = 1;
  TORCH_ARG(bool, elementwise_affine) = true;
  TORCH_ARG(bool, bias) = true;
  // Whether those axes follow the batch axis, as in (N, C, H, W).
  TORCH_ARG(bool, channels_first) = false;
  TORCH_ARG(Squash, squash) = Squash::tanh;
  // A number adds the parameter `shift`. Without one only Squash::erf has it, from 0.
  TORCH_ARG(std::optional<double>, init_shift);
  // Whether alpha, and the shift if there is one, have the shape of the weight.
  TORCH_ARG(bool, per_channel) = false;
};

// y = weight * squash(alpha * x + shift) + bias. What the options leave out is undefined here.
// NOLINTNEXTLINE(bugprone-exception-escape): the move constructor of torch's Module may throw.
class DyTImpl : public torch::nn::Cloneable<DyTImpl> {
 public:
  DyTOptions options;
  torch::Tensor alpha;
  torch::Tensor weight;
  torch::Tensor bias;
  torch::Tensor shift;
  torch::Tensor gain;

  explicit DyTImpl(DyTOptions chosen) : options(std::move(chosen)) { DyTImpl::reset(); }

  void reset() override {
    check_options();
    const auto add = [this](const char* name, at::IntArrayRef shape, bool present) {
      return present ? register_parameter(name, torch::empty(shape)) : torch::Tensor();
    };
    const bool affine = options.elementwise_affine();
    const auto inner =
        options.per_channel() ? options.normalized_shape() : std::vector<std::int64_t>{1};
    alpha = add("alpha", inner, true);
    weight = add("weight", options.normalized_shape(), affine);
    bias = add("bias", options.normalized_shape(), affine && options.bias());
    shift = add("shift", inner, options.init_shift() || options.squash() == Squash::erf);
    const bool has_gain = !affine && options.init_weight() != 1;
    gain = has_gain ? register_buffer("gain", torch::empty({})) : torch::Tensor();
    reset_parameters();
  }

  // Sets alpha to init_alpha, weight to init_weight, shift to init_shift, and bias to 0.
  void reset_parameters() {
    const at::NoGradGuard no_grad;
    const auto fill = [](const torch::Tensor& tensor, double value) {
      if (tensor.defined()) tensor.fill_(value);
    };
    fill(alpha, options.init_alpha());
    fill(weight, options.init_weight());
    fill(gain, options.init_weight());
    fill(bias, 0);
    fill(shift, options.init_shift().value_or(0));
  }

  // The result has the shape and the dtype of x. Not const, since torch's containers refuse that.
  torch::Tensor forward(const torch::Tensor& x) { return modulated(x, weight, bias); }

  // The same, with `scale` and `offset` in the place of the layer's own weight and bias. Each may
  // have values for every example, as in adaLN: the shape (batch, 1, ..., channels).
  [[nodiscard]] torch::Tensor modulated(const torch::Tensor& x, const torch::Tensor& scale,
                                        const torch::Tensor& offset) const {
    namespace ops = detail::libtorch;
    const ops::Operands operands{x, alpha, scale, offset, shift};
    const ops::Form form{std::ssize(options.normalized_shape()), options.channels_first(),
                         options.squash()};
    ops::check_operands(operands, form, options.normalized_shape());
    const torch::Tensor y = ops::apply(operands, form);
    return gain.defined() ? y * gain : y;
  }

  void pretty_print(std::ostream& stream) const override {
    stream << "dyt::DyT(" << at::IntArrayRef(options.normalized_shape())
           << ", init_alpha=" << options.init_alpha();
    if (options.init_weight() != 1) stream << ", init_weight=" << options.init_weight();
    if (!weight.defined()) stream << ", elementwise_affine=false";
    if (weight.defined() && !bias.defined()) stream << ", bias=false";
    if (options.channels_first()) stream << ", channels_first=true";
    if (options.squash() != Squash::tanh) stream << ", squash=" << squash_name();
    if (const auto& start = options.init_shift()) stream << ", init_shift=" << *start;
    if (options.per_channel()) stream << ", per_channel=true";
    stream << ')';
  }

 private:
  [[nodiscard]] const char* squash_name() const {
    return dyt_squash_name(static_cast<dyt_squash>(options.squash()));
  }

  void check_options() const {
    const at::IntArrayRef shape = options.normalized_shape();
    TORCH_CHECK_VALUE(!shape.empty() && *std::min_element(shape.begin(), shape.end()) >= 0,
                      "normalized_shape needs an axis and no negative size, but is ", shape);
    TORCH_CHECK_VALUE(std::isfinite(options.init_alpha()), "init_alpha must be finite, but is ",
                      options.init_alpha());
    TORCH_CHECK_VALUE(std::isfinite(options.init_weight()), "init_weight must be finite, but is ",
                      options.init_weight());
    const double init_shift = options.init_shift().value_or(0);
    TORCH_CHECK_VALUE(std::isfinite(init_shift), "init_shift must be finite, but is ", init_shift);
    TORCH_CHECK_VALUE(squash_name() != nullptr, "squash has the unknown value ",
                      static_cast<dyt_squash>(options.squash()));
  }
};

TORCH_MODULE(DyT);

}  // namespace dyt
