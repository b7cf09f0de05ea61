// A seeded random call of the layer, and the check of its results against the formula. A check
// that fails throws std::runtime_error.
#pragma once

#include <string>

#include "reference.hpp"

namespace oracle {

struct Problem {
  static constexpr double kUntouched = 77;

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

  std::mt19937 random{seed};
  std::int64_t width = shape.channels * shape.inner;
  std::int64_t stride = width + gap;
  std::int64_t span = shape.rows > 0 ? shape.rows* stride - gap : 0;
  Array x = Array::normal(dtype, span, random, scale);
  Array other = Array::normal(dtype, span, random);  // the residual, or dy
  Array alpha{parameter_dtype, 1, seed % 4 == 0 ? -0.75 : 0.625};
  Array shift{parameter_dtype, 1, has_shift ? 0.25 : 0};
  Array weight = Array::normal(parameter_dtype, shape.channels, random);
  Array bias = Array::normal(parameter_dtype, shape.channels, random);

  Array out{dtype, span, kUntouched};
  Array sum = out;
  Array dalpha{parameter_dtype, 1, kUntouched};
  Array dshift = dalpha;
  Array dweight{parameter_dtype, shape.channels, kUntouched};
  Array dbias = dweight;
  std::vector<double> workspace{};

  // Sized on first use, since the CUDA cases have their own.
  std::vector<double>& cpu_workspace() {
    workspace.resize(dyt_backward_workspace_size(shape.channels) / 8, NAN);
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
    dyt::check(dyt_forward(&view, shape, x.in(stride), out.out(stride), executor));
  }
  void add_forward(const dyt_executor* executor = nullptr) {
    const dyt_layer view = layer();
    dyt::check(dyt_add_forward(&view, shape, x.in(stride), other.in(stride), out.out(stride),
                               sum.out(stride), executor));
  }
  void backward(const dyt_executor* executor = nullptr) {
    const dyt_layer view = layer();
    const dyt_gradients to = gradients();
    std::vector<double>& scratch = cpu_workspace();
    dyt::check(dyt_backward(&view, shape, x.in(stride), other.in(stride), out.out(stride), &to,
                            scratch.data(), scratch.size() * 8, executor));
  }

  // Checks `out` as the layer's output for `input`.
  void expect_forward(const Array& input) const {
    const double error = dtype == DYT_BFLOAT16 && which == DYT_TANH ? 8e-5 : arithmetic_error();
    expect_each([&](std::int64_t i, std::int64_t c) {
      const double y = w(c) * squash(which, argument(input[i])) + (has_bias ? bias[c] : 0);
      require_near(out[i], y, once_rounded(y, error * (std::abs(w(c)) + std::abs(y))), "y", i);
    });
  }

  void expect_sum() const {
    Array added = sum;
    expect_each([&](std::int64_t i, std::int64_t) {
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
    Sum of_alpha;
    Sum of_shift;
    std::vector<Sum> of_weight(shape.channels);
    std::vector<Sum> of_bias(shape.channels);
    expect_each([&](std::int64_t i, std::int64_t c) {
      const double gw = other[i] * w(c);
      const double du = gw * slope(which, argument(x[i]));
      of_alpha.add(du * x[i], gw * x[i]);
      of_shift.add(du, gw);
      of_weight[c].add(other[i] * squash(which, argument(x[i])), other[i]);
      of_bias[c].add(other[i], other[i]);
      const double dx = alpha[0] * du;
      require_near(out[i], dx, once_rounded(dx, arithmetic_error() * std::abs(gw)), "dx", i);
    });
    const auto match = [&](const char* name, bool present, const Array& actual, std::int64_t c,
                           const Sum& total) {
      const auto value = static_cast<double>(total.value);
      const double tolerance = step(parameter_dtype, value) + arithmetic_error() * total.size;
      require_near(actual[c], present ? value : kUntouched, present ? tolerance : 0, name, c);
    };
    match("dalpha", true, dalpha, 0, of_alpha);
    match("dshift", has_shift, dshift, 0, of_shift);
    for (std::int64_t c = 0; c < shape.channels; ++c) {
      match("dweight", has_weight, dweight, c, of_weight[c]);
      match("dbias", has_bias, dbias, c, of_bias[c]);
    }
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
                               to_string(shape.inner) + (has_shift ? " shifted" : "") + " seed " +
                               to_string(seed) + ": " + error.what());
    }
  }
  void expect_all(const dyt_executor* executor = nullptr) { expect_all_of(*this, executor); }

 private:
  [[nodiscard]] double arithmetic_error() const { return dtype == DYT_FLOAT64 ? 4e-15 : 1e-6; }
  // The error may take a value past a power of two, where the steps are twice as long.
  [[nodiscard]] double once_rounded(double exact, double error) const {
    return error + 0.51 * step(dtype, std::abs(exact) + error);
  }
  [[nodiscard]] double w(std::int64_t channel) const { return has_weight ? weight[channel] : 1; }
  [[nodiscard]] double argument(double input) const { return alpha[0] * input + shift[0]; }

  // Checks every element, and that what lies before and between the rows is untouched.
  template <class Check>
  void expect_each(const Check& check) const {
    for (std::int64_t i = -1; i < span; ++i) {
      if (i >= 0 && i % stride < width) {
        check(i, i % stride / shape.inner);
      } else {
        require_near(out[i], kUntouched, 0, "the space around the output", i);
      }
    }
  }
};

}  // namespace oracle
