// The curve of a norm, and fits to it. fit.h defines each figure, the errors and thread safety.
#pragma once

#include <cstdint>
#include <iterator>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <utility>
#include <vector>

#include "dyt/base.hpp"
#include "dyt/fit.h"

namespace dyt {

enum class Norm : dyt_norm { layernorm = DYT_LAYERNORM, rmsnorm = DYT_RMSNORM };

using CurveSummary = dyt_curve_summary;
using CurveShape = dyt_curve_shape;

struct ChannelSizes {
  std::vector<double> rms;
  std::vector<double> peak;
};

struct LayerFit {
  double alpha = 0;
  double error = 0;
  std::vector<double> weight;
  std::vector<double> bias;  // empty if none was asked for
};

struct CurveOptions {
  std::optional<Input> original = std::nullopt;
  std::span<const std::uint8_t> keep = {};  // empty keeps every token
  const Executor* executor = nullptr;
};

class Curve {
 public:
  Curve(Norm norm, std::int64_t channels, double eps = 1e-5, double sigma_limit = 0)
      : channels_(channels) {
    dyt_curve* curve = nullptr;
    check(dyt_curve_create(static_cast<dyt_norm>(norm), channels, eps, sigma_limit, &curve));
    curve_.reset(curve);
  }

  void add(const Shape& shape, const Input& x, const CurveOptions& options = {}) {
    const dyt_tensor input = x.view(shape, "x");
    const dyt_tensor original =
        options.original ? options.original->view(shape, "original") : input;
    std::int64_t tokens = 0;
    if (!options.keep.empty() && (__builtin_mul_overflow(shape.rows, shape.inner, &tokens) ||
                                  tokens != std::ssize(options.keep))) {
      throw std::invalid_argument("keep must have one byte for each of rows x inner tokens");
    }
    check(dyt_curve_add(curve_.get(), shape, input, options.original ? &original : nullptr,
                        options.keep.empty() ? nullptr : options.keep.data(), options.executor));
  }

  [[nodiscard]] CurveSummary summary() const {
    CurveSummary summary{};
    check(dyt_curve_summarize(curve_.get(), &summary));
    return summary;
  }

  [[nodiscard]] ChannelSizes channels() const {
    ChannelSizes sizes{std::vector<double>(channels_), std::vector<double>(channels_)};
    check(dyt_curve_channels(curve_.get(), sizes.rms.data(), sizes.peak.data()));
    return sizes;
  }

  [[nodiscard]] CurveShape fit_shape(Squash squash = Squash::tanh) const {
    CurveShape shape{};
    check(dyt_curve_fit_shape(curve_.get(), static_cast<dyt_squash>(squash), &shape));
    return shape;
  }

  [[nodiscard]] LayerFit fit_layer(Squash squash = Squash::tanh, bool with_bias = true,
                                   const Executor* executor = nullptr) const {
    std::vector<double> weight(channels_);
    std::vector<double> bias(with_bias ? channels_ : 0);
    dyt_layer_fit fit{};
    check(dyt_curve_fit_layer(curve_.get(), static_cast<dyt_squash>(squash), &fit, weight.data(),
                              with_bias ? bias.data() : nullptr, executor));
    return {fit.alpha, fit.error, std::move(weight), std::move(bias)};
  }

 private:
  std::int64_t channels_;
  std::unique_ptr<dyt_curve, decltype(&dyt_curve_destroy)> curve_{nullptr, dyt_curve_destroy};
};

}  // namespace dyt
