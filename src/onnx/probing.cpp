// `probe` of dyt/onnx.hpp.
#include <algorithm>
#include <numeric>
#include <random>

#include "convert/norms.hpp"
#include "dyt/fit.hpp"
#include "dyt/onnx.hpp"
#include "onnx/algebra.hpp"
#include "onnx/passes.hpp"
#include "onnx/refusal.hpp"

namespace dyt::onnx {
namespace {

constexpr Index kProbedTokens = 16'384;
constexpr std::size_t kExtremeChannels = 5;
constexpr Index kDrawnTokens = 32, kDrawnChannels = 24;

// Some values of a few tokens, among them each one's extremes and the token with the largest.
std::vector<NormCurve::Point> sample_of(converter::Algebra& algebra, const converter::Norm& norm,
                                        const Matrix& x) {
  const auto size = [](float value) { return std::abs(value); };
  std::mt19937 random(0);
  std::vector<Index> tokens{
      (std::ranges::max_element(x.data(), x.data() + x.rows() * x.columns(), {}, size) - x.data()) /
      x.columns()};
  while (std::ssize(tokens) < kDrawnTokens)
    tokens.push_back(static_cast<Index>(random() % x.rows()));
  const Matrix inputs = x.rows_at(tokens), outputs = inputs.copy();
  converter::normalise(algebra, norm, outputs);
  std::vector<NormCurve::Point> points;
  for (Index i = 0; i < inputs.rows(); ++i) {
    const auto [least, most] = std::ranges::minmax_element(inputs[i]);
    std::vector<Index> channels{least - inputs[i].begin(), most - inputs[i].begin()};
    while (std::ssize(channels) < kDrawnChannels)
      channels.push_back(static_cast<Index>(random() % x.columns()));
    for (const Index c : channels) points.push_back({inputs[i][c], outputs[i][c]});
  }
  return points;
}

NormCurve curve_of(converter::Algebra& algebra, const NormSite& site, const Matrix& x) {
  if (!converter::is_finite(x))
    refuse("the input of {} has a NaN, an infinity or a value past 1e19", site.name);
  Curve curve(site.norm.is_centred ? dyt::Norm::layernorm : dyt::Norm::rmsnorm, x.columns(),
              site.norm.eps);
  curve.add({x.rows(), x.columns()}, {x.data(), x.stride()}, {.executor = algebra.executor()});
  const CurveSummary s = curve.summary();
  NormCurve result{site.name,
                   site.kind(),
                   site.role,
                   x.columns(),
                   s.tokens,
                   s.std,
                   s.line_slope,
                   s.line_offset,
                   s.line_error,
                   {},
                   s.sigma_min,
                   s.sigma_p05,
                   s.sigma_median,
                   s.sigma_p95,
                   s.sigma_max,
                   {},
                   sample_of(algebra, site.norm, x)};
  for (dyt_squash squash = 0; dyt_squash_name(squash) != nullptr; ++squash) {
    const CurveShape fit = curve.fit_shape(static_cast<Squash>(squash));
    result.fits.push_back({dyt_squash_name(squash), fit.alpha, fit.gain, fit.offset, fit.error,
                           fit.saturated, fit.bend});
  }
  const ChannelSizes sizes = curve.channels();
  for (Index c = 0; c < x.columns(); ++c)
    result.extreme_channels.push_back({c, sizes.peak[c], sizes.rms[c]});
  std::ranges::stable_sort(result.extreme_channels, std::greater(), &NormCurve::Channel::peak);
  result.extreme_channels.resize(std::min(result.extreme_channels.size(), kExtremeChannels));
  return result;
}

}  // namespace

Probe probe(const fs::path& model, const Data& data, const Progress& progress) {
  const Subject subject(model, data);
  std::vector<Index> examples;
  Index tokens = 0;
  for (const Index example : subject.examples.all()) {
    if (tokens >= kProbedTokens) break;
    examples.push_back(example);
    tokens += subject.tokens_of(example);
  }
  Blas algebra;
  Passes passes(subject, algebra, subject.examples.batches(examples, kTokensABatch), {});
  Probe result{{}, subject.norms.skipped};
  double done = 0;
  while (const std::optional<converter::Stop> stop = passes.advance()) {
    const NormSite& site = subject.site(stop->norm);
    const Matrix x(stop->rows, std::ssize(site.norm.weight));
    passes.input(x);
    if (stop->rows == 0) {
      result.skipped.push_back({site.name, "no token reached it"});
    } else {
      result.norms.push_back(curve_of(algebra, site, x));
    }
    if (progress) progress("Probing", ++done / static_cast<double>(subject.norms.found.size()));
  }
  if (result.norms.empty()) refuse("no token reached a norm");
  return result;
}

}  // namespace dyt::onnx
