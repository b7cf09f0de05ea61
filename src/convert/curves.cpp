#include "convert/curves.hpp"

#include <algorithm>
#include <cmath>

#include "convert/norms.hpp"

namespace dyt::converter {
namespace {

// Tokens with this many times the usual sigma are left to saturate, and stay out of the fit.
constexpr double kSaturated = 3;
// A norm that runs again is fitted again when its tokens have grown by this much, and at the end.
constexpr double kGrowth = 1.25;
// As in fit.h's fit: in square roots of the width, the most that a channel's bias may cancel.
constexpr double kLargestOffset = 4;

}  // namespace

CurveFit::CurveFit(Work& work, const Norm& norm, Fitting fitting)
    : work_(work),
      norm_(norm),
      fitting_(fitting),
      curve_(norm.is_centred ? dyt::Norm::layernorm : dyt::Norm::rmsnorm, std::ssize(norm.weight),
             norm.eps, fitting == Fitting::moments ? kSaturated : 0) {}

void CurveFit::add(const Matrix& x, const Matrix& original) {
  curve_.add({x.rows(), x.columns()}, {x.data(), x.stride()},
             {.original = Input(original.data(), original.stride()),
              .executor = work_.algebra.executor()});
  if (fitting_ == Fitting::moments) return;
  normalise(work_.algebra, norm_, rows_.emplace_back(x, original.copy()).second);
}

Dyt CurveFit::layer() const {
  const LayerFit fit = curve_.fit_layer(work_.options.squash, true, work_.algebra.executor());
  Dyt bare{static_cast<float>(fit.alpha), 0, Vector(fit.weight.begin(), fit.weight.end()),
           Vector(fit.bias.begin(), fit.bias.end())};
  if (fitting_ == Fitting::least_squares) bare = fit_channels(work_, bare.alpha, rows_, fitting_);
  return with_affine(std::move(bare), norm_);
}

Dyt fit_channels(Work& work, float alpha, const std::vector<std::pair<Matrix, Matrix>>& pairs,
                 Fitting fitting) {
  struct Sums {
    double t = 0, y = 0, tt = 0, ty = 0, yy = 0;
  };
  std::vector<Sums> channels(pairs.front().first.columns());
  double count = 0;
  for (const auto& [x, y] : pairs) {
    const Matrix t = output_of(work.algebra, Dyt{alpha, 0, {}, {}}, work.options.squash, x);
    count += static_cast<double>(x.rows());
    for (Index i = 0; i < x.rows(); ++i) {
      for (Index c = 0; c < x.columns(); ++c) {
        const double value = t[i][c];
        channels[c].t += value;
        channels[c].y += y[i][c];
        channels[c].tt += value * value;
        channels[c].ty += value * y[i][c];
        channels[c].yy += double{y[i][c]} * y[i][c];
      }
    }
  }
  Dyt layer{alpha, 0, Vector(channels.size()), Vector(channels.size())};
  for (std::size_t c = 0; c < channels.size(); ++c) {
    const double t = channels[c].t / count;
    const double y = channels[c].y / count;
    const double variance = channels[c].tt / count - t * t + 1e-12;
    double slope = (channels[c].ty / count - t * y) / variance;
    if (fitting == Fitting::moments) {
      const double wanted = std::max(channels[c].yy / count - y * y, 0.0);
      slope = std::copysign(std::sqrt(wanted / std::abs(variance)), slope);
    }
    const double largest = kLargestOffset * std::sqrt(channels.size()) / std::abs(t);
    layer.weight[c] = static_cast<float>(std::clamp(slope, -largest, largest));
    layer.bias[c] = static_cast<float>(y - layer.weight[c] * t);
  }
  return layer;
}

void LoneNorms::visit(Passes& passes, const Stop& stop) {
  if (open_.contains(stop.norm)) {
    repeated_.insert(stop.norm);
  } else {
    const Fitting fitting = work_.options.shrinks ? Fitting::least_squares : Fitting::moments;
    open_.emplace(stop.norm, Progress{CurveFit(work_, work_.norm(stop.norm), fitting)});
  }
  Progress& progress = open_.at(stop.norm);
  if (stop.rows > 0) {
    progress.fit.add(work_.input(passes, stop), work_.original_input(passes, stop, stop.rows));
    progress.tokens += stop.rows;
  }
  const double enough = static_cast<double>(progress.fitted_on) * (stop.is_last_call ? 1 : kGrowth);
  if (static_cast<double>(progress.tokens) > std::max(enough, 1.0)) {
    progress.fitted_on = progress.tokens;
    const Dyt layer = progress.fit.layer();
    passes.set_layer(stop.norm, layer);
    work_.add_result(stop.norm, layer);
  }
  if (stop.is_last_call && progress.fitted_on > 0) open_.erase(stop.norm);
}

std::set<ModuleId> LoneNorms::finish() {
  for (const auto& [norm, progress] : open_) {
    if (progress.tokens > std::max<Index>(progress.fitted_on, 1)) {
      work_.add_result(norm, progress.fit.layer());
    }
  }
  std::erase_if(repeated_, [&](ModuleId norm) { return !work_.result.layers.contains(norm); });
  return repeated_;
}

}  // namespace dyt::converter
