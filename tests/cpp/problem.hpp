// A seeded random call of the layer, and the check of its results against the formula. A check
// that fails throws std::runtime_error.
#pragma once

#include <string>

#include "reference.hpp"

namespace oracle {

// Which of the forms of dyt_form a problem has.
enum Forms { kUsual = 0, kAlphas = 1, kShifts = 2, kWeights = 4, kBiases = 8, kEveryForm = 15 };

struct Problem {
  static constexpr double kUntouched = 77;
  // Where one element's parameters are. Only the weight's gradient is laid out otherwise.
  struct Place {
    std::int64_t alpha, shift, weight, bias, dweight;
  };

  dyt_squash which;
  dyt_dtype dtype;
  dyt_shape shape;
  std::int64_t gap = 0;  // elements between rows
  dyt_dtype parameter_dtype = dtype;
  bool has_weight = true;
  bool has_bias = true;
  double scale = 3;
  unsigned seed = 1;
  bool has_shift = which == DYT_ERF;
  int forms = kUsual;
  std::int64_t examples = 1;
  // The examples' weights have gaps between them, and their biases none.
  dyt_form form{sizeof(dyt_form),
                forms& kAlphas,
                forms& kShifts,
                examples,
                (forms & kWeights) != 0 ? shape.channels + 3 : 0,
                (forms & kBiases) != 0 ? shape.channels : 0};

  std::mt19937 random{seed};
  std::int64_t width = shape.channels * shape.inner;
  std::int64_t stride = width + gap;
  std::int64_t span = shape.rows > 0 ? shape.rows* stride - gap : 0;
  Array x = Array::normal(dtype, span, random, scale);
  Array other = Array::normal(dtype, span, random);  // the residual, or dy
  Array alpha = inner(kAlphas, seed % 4 == 0 ? -0.75 : 0.625);
  Array shift = inner(kShifts, has_shift ? 0.25 : 0);
  Array weight =
      Array::normal(parameter_dtype, (examples - 1) * form.weight_stride + shape.channels, random);
  Array bias =
      Array::normal(parameter_dtype, (examples - 1) * form.bias_stride + shape.channels, random);

  Array out{dtype, span, kUntouched};
  Array sum = out;
  Array dalpha{parameter_dtype, alpha.size, kUntouched};
  Array dshift{parameter_dtype, shift.size, kUntouched};
  Array dweight{parameter_dtype, ((forms & kWeights) != 0 ? examples : 1) * shape.channels,
                kUntouched};
  Array dbias{parameter_dtype, bias.size, kUntouched};
  std::vector<double> workspace{};

  // Sized on first use, since the CUDA cases have their own.
  std::vector<double>& cpu_workspace() {
    workspace.resize(dyt_form_workspace_size(&form, shape.channels) / 8, NAN);
    return workspace;
  }

  dyt_layer layer() {
    return {which, alpha.parameter(), has_weight ? weight.parameter() : dyt_parameter{},
            has_bias ? bias.parameter() : dyt_parameter{},
            has_shift ? shift.parameter() : dyt_parameter{}};
  }
  dyt_gradients gradients() {
    return {dalpha.data(), has_weight ? dweight.data() : nullptr, has_bias ? dbias.data() : nullptr,
            has_shift ? dshift.data() : nullptr};
  }

  void forward(const dyt_executor* executor = nullptr) {
    const dyt_layer view = layer();
    dyt::check(dyt_form_forward(&form, &view, shape, x.in(stride), out.out(stride), executor));
  }
  void add_forward(const dyt_executor* executor = nullptr) {
    const dyt_layer view = layer();
    dyt::check(dyt_form_add_forward(&form, &view, shape, x.in(stride), other.in(stride),
                                    out.out(stride), sum.out(stride), executor));
  }
  void backward(const dyt_executor* executor = nullptr) {
    const dyt_layer view = layer();
    const dyt_gradients to = gradients();
    std::vector<double>& scratch = cpu_workspace();
    dyt::check(dyt_form_backward(&form, &view, shape, x.in(stride), other.in(stride),
                                 out.out(stride), &to, scratch.data(), scratch.size() * 8,
                                 executor));
  }

  // Checks `out` as the layer's output for `input`.
  void expect_forward(const Array& input) const {
    const double error = dtype == DYT_BFLOAT16 && which == DYT_TANH ? 8e-5 : arithmetic_error();
    expect_each([&](std::int64_t i, const Place& at) {
      const double y =
          w(at) * squash(which, argument(at, input[i])) + (has_bias ? bias[at.bias] : 0);
      require_near(out[i], y, once_rounded(y, error * (std::abs(w(at)) + std::abs(y))), "y", i);
    });
  }

  void expect_sum() const {
    Array added = sum;
    expect_each([&](std::int64_t i, const Place&) {
      added.set(i, x[i] + other[i]);
      require_near(sum[i], added[i], 0, "sum", i);
    });
    expect_forward(added);
  }

  void expect_backward() const {
    // Each sum's tolerance scales with the sum of the sizes of its terms.
    struct Sum {
      long double value = 0;
      double size = 0;
      void add(double term, double bound) { value += term, size += std::abs(bound); }
    };
    std::vector<Sum> of_alpha(dalpha.size);
    std::vector<Sum> of_shift(dshift.size);
    std::vector<Sum> of_weight(dweight.size);
    std::vector<Sum> of_bias(dbias.size);
    expect_each([&](std::int64_t i, const Place& at) {
      const double gw = other[i] * w(at);
      const double du = gw * slope(which, argument(at, x[i]));
      of_alpha[at.alpha].add(du * x[i], gw * x[i]);
      of_shift[at.shift].add(du, gw);
      of_weight[at.dweight].add(other[i] * squash(which, argument(at, x[i])), other[i]);
      of_bias[at.bias].add(other[i], other[i]);
      const double dx = alpha[at.alpha] * du;
      // erf has no slope where it rounds to 1, and the true one there is 2u times that rounding.
      const bool is_flat = which == DYT_ERF && out[i] == 0;
      const double size = std::abs(gw) * std::max(is_flat ? 4.0 : 1.0, std::abs(alpha[at.alpha]));
      require_near(out[i], dx, once_rounded(dx, arithmetic_error() * size), "dx", i);
    });
    const auto match = [&](const char* name, bool present, const Array& actual,
                           const std::vector<Sum>& totals) {
      for (std::int64_t i = 0; i < actual.size; ++i) {
        const auto value = static_cast<double>(totals[i].value);
        const double tolerance = step(parameter_dtype, value) + arithmetic_error() * totals[i].size;
        require_near(actual[i], present ? value : kUntouched, present ? tolerance : 0, name, i);
      }
    };
    match("dalpha", true, dalpha, of_alpha);
    match("dshift", has_shift, dshift, of_shift);
    match("dweight", has_weight, dweight, of_weight);
    match("dbias", has_bias, dbias, of_bias);
  }

  // Checks the three operations. `runner` has them, and leaves their results in this problem.
  template <class Runner, class... Arguments>
  void expect_all_of(Runner& runner, Arguments... arguments) {
    const Array x_before = x;
    const Array other_before = other;
    try {
      runner.forward(arguments...);
      expect_forward(x);
      runner.add_forward(arguments...);
      expect_sum();
      runner.backward(arguments...);
      expect_backward();
      if (x != x_before || other != other_before) throw std::runtime_error("an input changed");
    } catch (const std::runtime_error& error) {
      using std::to_string;
      throw std::runtime_error(std::string(dyt_squash_name(which)) + " " + dyt_dtype_name(dtype) +
                               " " + to_string(shape.rows) + "x" + to_string(shape.channels) + "x" +
                               to_string(shape.inner) + (has_shift ? " shifted" : "") + " forms " +
                               to_string(forms) + " seed " + to_string(seed) + ": " + error.what());
    }
  }
  void expect_all(const dyt_executor* executor = nullptr) { expect_all_of(*this, executor); }

 private:
  [[nodiscard]] double arithmetic_error() const { return dtype == DYT_FLOAT64 ? 4e-15 : 1e-6; }
  // The error may take a value past a power of two, where the steps are twice as long.
  [[nodiscard]] double once_rounded(double exact, double error) const {
    return error + 0.51 * step(dtype, std::abs(exact) + error);
  }
  [[nodiscard]] double w(const Place& at) const { return has_weight ? weight[at.weight] : 1; }
  [[nodiscard]] double argument(const Place& at, double input) const {
    return alpha[at.alpha] * input + shift[at.shift];
  }
  [[nodiscard]] Array inner(int which_form, double value) const {
    Array values(parameter_dtype, (forms & which_form) != 0 ? shape.channels : 1, value);
    for (std::int64_t c = 1; c < values.size; ++c)
      values.set(c, value * static_cast<double>(c * 5 % 11 - 3) / 4);
    return values;
  }
  [[nodiscard]] Place place_of(std::int64_t i) const {
    const std::int64_t c = i % stride / shape.inner;
    const std::int64_t example = i / stride / (shape.rows / examples);
    return {(forms & kAlphas) != 0 ? c : 0, (forms & kShifts) != 0 ? c : 0,
            example * form.weight_stride + c, example * form.bias_stride + c,
            ((forms & kWeights) != 0 ? example * shape.channels : 0) + c};
  }

  // Checks every element, and that what lies before and between the rows is untouched.
  template <class Check>
  void expect_each(const Check& check) const {
    for (std::int64_t i = -1; i < span; ++i) {
      if (i >= 0 && i % stride < width) {
        check(i, place_of(i));
      } else {
        require_near(out[i], kUntouched, 0, "the space around the output", i);
      }
    }
  }
};

}  // namespace oracle
