// Fitting a squash to a curve: the weight and bias in closed form, alpha by a line search.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <vector>

#include "common/arguments.hpp"
#include "common/error.hpp"
#include "common/parallel.hpp"
#include "dyt/layer.h"
#include "fit/curve.hpp"

namespace dyt::fit {
namespace {

// Sums over elements of t = squash(alpha * x), x and y.
struct Sums {
  double count = 0, t = 0, tt = 0, tx = 0, ty = 0, y = 0, yy = 0;

  [[nodiscard]] Sums centred() const {
    return {count, 0, tt - t * t / count, tx, ty - t * y / count, 0, yy - y * y / count};
  }
};

// A bin stands as two equal points, one standard deviation either side of its mean, on its line of
// y on x. That gives exact sums for a straight squash, and is of third order for a curved one.
class Points {
 public:
  explicit Points(const Channel& channel) : yy_(channel.yy) {
    for (const Bin& bin : channel.bins) {
      if (bin.count == 0) continue;
      const double x = bin.x / bin.count;
      const double y = bin.y / bin.count;
      const double variance = bin.xx / bin.count - x * x;
      // Below this the variance is rounding error, and the slope with it.
      const double dx = variance > 1e-12 * x * x ? std::sqrt(variance) : 0;
      const double dy = dx > 0 ? (bin.xy / bin.count - x * y) / dx : 0;
      x_.insert(x_.end(), {x - dx, x + dx});
      y_.insert(y_.end(), {y - dy, y + dy});
      count_.insert(count_.end(), 2, bin.count / 2);
    }
  }

  [[nodiscard]] Sums sums(dyt_squash squash, double alpha) const {
    std::array<double, std::size_t{2} * kBins> t;
    const std::int64_t size = std::ssize(x_);
    const dyt_layer layer{squash, {&alpha, DYT_FLOAT64}, {}, {}, {}};
    // The arguments are our own, and the squash has been checked, so this cannot fail.
    dyt_forward(&layer, {1, size, 1}, {x_.data(), size, DYT_FLOAT64}, {t.data(), size, DYT_FLOAT64},
                nullptr);
    Sums sums{.yy = yy_};
    for (std::int64_t i = 0; i < size; ++i) {
      const double weighted = count_[i] * t[i];
      sums.count += count_[i];
      sums.t += weighted;
      sums.tt += weighted * t[i];
      sums.tx += weighted * x_[i];
      sums.ty += weighted * y_[i];
      sums.y += count_[i] * y_[i];
    }
    return sums;
  }

  // Takes x as uniform within each bin.
  [[nodiscard]] double count_beyond(double limit) const {
    double count = 0;
    for (std::size_t i = 0; i < x_.size(); i += 2) {
      const double past = std::abs(x_[i] + x_[i + 1]) / 2 - limit;
      const double width = std::numbers::sqrt3 * (x_[i + 1] - x_[i]);
      const double share = width > 0 ? std::clamp(0.5 + past / width, 0.0, 1.0) : past > 0 ? 1 : 0;
      count += 2 * count_[i] * share;
    }
    return count;
  }

 private:
  std::vector<double> x_, y_, count_;
  double yy_;
};

struct Line {
  double weight = 0, bias = 0, squared_error = 0;
};

enum class Rule { least_squares, same_spread };

// `largest_offset` bounds what the bias has to cancel.
Line fit_line(const Sums& raw, Rule rule, bool with_bias,
              double largest_offset = std::numeric_limits<double>::infinity()) {
  const Sums sums = with_bias ? raw.centred() : raw;
  double weight = 0;
  // A channel that is constant, or wholly saturated, has no slope to find.
  if (sums.tt > 1e-12 * raw.tt) {
    weight = rule == Rule::least_squares ? sums.ty / sums.tt
                                         : std::sqrt(std::max(sums.yy, 0.0) / sums.tt);
  }
  const double offset = std::abs(weight * raw.t / raw.count);
  if (offset > largest_offset) weight *= largest_offset / offset;
  return {weight, with_bias ? (raw.y - weight * raw.t) / raw.count : 0,
          std::max(sums.yy - 2 * weight * sums.ty + weight * weight * sums.tt, 0.0)};
}

// The error may have several dips, so try each octave, then close in on the best by golden section.
template <class Error>
double best_alpha(const dyt_curve& curve, double lowest_octave, const Error& error) {
  constexpr double kHighestOctave = 2;
  const double median = curve.sigmas.quantile(0.5);
  const auto alpha_at = [&](double octave) {
    return std::exp2(octave) / (median > 0 ? median : 1);
  };
  double best = lowest_octave;
  double least = error(alpha_at(best));
  const auto improves = [&](double octave) {
    const double value = error(alpha_at(octave));
    if (value >= least) return false;
    best = octave;
    least = value;
    return true;
  };
  for (int step = 1; lowest_octave + step <= kHighestOctave; ++step) improves(lowest_octave + step);

  double low = std::max(best - 1, lowest_octave);
  double high = std::min(best + 1, kHighestOctave);
  while (high - low > 0.01) {
    const double previous = best;
    const double far = high - best > best - low ? high : low;
    const double trial = best + (2 - std::numbers::phi) * (far - best);
    if (improves(trial)) {
      (trial > previous ? low : high) = previous;
    } else {
      (trial > previous ? high : low) = trial;
    }
  }
  return alpha_at(best);
}

double share_of_variance(double squared_error, const Channel& all) {
  const Bin sum = all.total();
  const double variance = all.yy - sum.y * sum.y / sum.count;
  return variance > 0 ? squared_error / variance : 0;
}

dyt_curve_shape fit_shape(const dyt_curve& curve, dyt_squash squash) {
  const Channel all = pooled(curve);
  const Points points(all);
  const auto line_at = [&](double alpha) {
    return fit_line(points.sums(squash, alpha), Rule::least_squares, true);
  };
  const double alpha = best_alpha(curve, -10, [&](double a) { return line_at(a).squared_error; });
  const Line line = line_at(alpha);

  const Sums sums = points.sums(squash, alpha);
  const Bin sum = all.total();
  const double tx = sums.tx - sums.t * sum.x / sum.count;
  const double spreads = sums.centred().tt * (sum.xx - sum.x * sum.x / sum.count);
  return {.alpha = alpha,
          .gain = line.weight,
          .offset = line.bias,
          .error = share_of_variance(line.squared_error, all),
          .saturated = points.count_beyond(2 / alpha) / sum.count,
          .bend = spreads > 0 ? std::clamp(1 - tx * tx / spreads, 0.0, 1.0) : 0};
}

dyt_layer_fit fit_layer(const dyt_curve& curve, dyt_squash squash, double* weight, double* bias,
                        const dyt_executor* executor) {
  const double lowest_octave = -std::log2(static_cast<double>(curve.channels.size())) / 2;
  const std::vector<Points> channels(curve.channels.begin(), curve.channels.end());
  // A channel that barely leaves saturation would get a huge weight, and the first token that did
  // leave it would run away. No normalised value passes the square root of the width.
  const double largest_offset = 4 * std::sqrt(static_cast<double>(channels.size()));
  std::vector<Line> lines(channels.size());
  const auto error_at = [&](double alpha) {
    detail::parallel_for(executor, std::ssize(channels), [&](std::int64_t i) {
      lines[i] = fit_line(channels[i].sums(squash, alpha), Rule::same_spread, bias != nullptr,
                          largest_offset);
    });
    double error = 0;
    for (const Line& line : lines) error += line.squared_error;
    return error;
  };
  const double alpha = best_alpha(curve, lowest_octave, error_at);
  const double error = error_at(alpha);
  for (std::size_t i = 0; i < lines.size(); ++i) {
    weight[i] = lines[i].weight;
    if (bias != nullptr) bias[i] = lines[i].bias;
  }
  return {alpha, share_of_variance(error, pooled(curve))};
}

}  // namespace
}  // namespace dyt::fit

using dyt::detail::guarded;
using dyt::detail::reject;

dyt_status dyt_curve_fit_shape(const dyt_curve* curve, dyt_squash squash, dyt_curve_shape* shape) {
  return guarded([&] {
    if (shape == nullptr) reject("shape is NULL");
    dyt::detail::check_squash(squash);
    *shape = dyt::fit::fit_shape(dyt::fit::filled(curve), squash);
  });
}

dyt_status dyt_curve_fit_layer(const dyt_curve* curve, dyt_squash squash, dyt_layer_fit* fit,
                               double* weight, double* bias, const dyt_executor* executor) {
  return guarded([&] {
    if (fit == nullptr) reject("fit is NULL");
    if (weight == nullptr) reject("weight is NULL");
    dyt::detail::check_squash(squash);
    dyt::detail::check_executor(executor);
    *fit = dyt::fit::fit_layer(dyt::fit::filled(curve), squash, weight, bias, executor);
  });
}
