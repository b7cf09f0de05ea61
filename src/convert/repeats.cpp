#include "convert/repeats.hpp"

#include <cmath>
#include <limits>

#include "convert/norms.hpp"

namespace dyt::converter {
namespace {

using Layers = std::map<ModuleId, Dyt>;

constexpr double kSizeTolerance = 0.05;
constexpr int kHalvings = 7;

// Both are shares of the size of the norms' outputs.
struct Outcome {
  double size = 0;
  double error = 0;
};

// `originals` has what the repeated norms gave at each call, once a first run has filled it.
Outcome run_with(Work& work, const Layers& layers, const std::set<ModuleId>& repeated,
                 std::vector<Matrix>& originals) {
  const std::unique_ptr<Passes> passes = work.model.start(Batches::few, {});
  for (const auto& [norm, layer] : layers) passes->set_layer(norm, layer);
  double ours = 0;
  double theirs = 0;
  double errors = 0;
  std::size_t call = 0;
  while (const std::optional<Stop> stop = passes->advance()) {
    if (!repeated.contains(stop->norm) || stop->rows == 0) continue;
    const Norm& norm = work.norm(stop->norm);
    const Matrix x(stop->rows, std::ssize(norm.weight));
    passes->input(x);
    const Matrix y = output_of(work.algebra, layers.at(stop->norm), work.options.squash, x);
    if (call == originals.size()) {
      originals.push_back(
          output_of(work.algebra, norm, work.original_input(*passes, *stop, stop->rows)));
    }
    const Matrix& wanted = originals[call++];
    if (wanted.rows() != y.rows() || wanted.columns() != y.columns()) continue;  // another route
    for (Index i = 0; i < y.rows(); ++i) {
      ours += dot(y[i], y[i]);
      theirs += dot(wanted[i], wanted[i]);
      add_scaled(y[i], wanted[i], -1);
      errors += dot(y[i], y[i]);
    }
  }
  constexpr double infinity = std::numeric_limits<double>::infinity();
  if (!std::isfinite(ours / theirs)) return {infinity, infinity};
  return {std::sqrt(ours / theirs), std::sqrt(errors / theirs)};
}

// With one gain for all channels, since their differences compound too.
Dyt with_one_gain(const Dyt& fitted, const Norm& norm) {
  Vector gains;
  for (std::size_t c = 0; c < norm.weight.size(); ++c) {
    if (norm.weight[c] != 0) gains.push_back(fitted.weight[c] / norm.weight[c]);
  }
  const float gain = gains.empty() ? 1 : median(gains);
  return with_affine(
      Dyt{fitted.alpha, 0, Vector(norm.weight.size(), gain), Vector(norm.weight.size())}, norm);
}

// Halves the range of gains, in octaves, until the size is right. Returns how far off it is.
double find_gain(Work& work, Layers& layers, const std::set<ModuleId>& repeated, float bend,
                 std::vector<Matrix>& originals) {
  const Layers start = layers;
  float low = -1;
  float high = 2;
  Outcome outcome;
  for (int i = 0; i < kHalvings; ++i) {
    const float middle = (low + high) / 2;
    layers = start;
    for (const ModuleId norm : repeated) {
      layers[norm].alpha *= bend;
      scale(layers[norm].weight, std::exp2(middle) / bend);
    }
    outcome = run_with(work, layers, repeated, originals);
    (outcome.size < 1 ? low : high) = middle;
  }
  return outcome.error + std::abs(outcome.size - 1);
}

}  // namespace

void rescale_repeated_layers(Work& work, const std::set<ModuleId>& repeated) {
  if (repeated.empty()) return;
  const Layers fitted = work.result.layers;
  std::vector<Matrix> originals;
  if (std::abs(run_with(work, fitted, repeated, originals).size - 1) < kSizeTolerance) return;

  Layers even = fitted;
  for (const ModuleId norm : repeated) even[norm] = with_one_gain(even[norm], work.norm(norm));
  double least = std::numeric_limits<double>::infinity();
  for (const Layers& start : {fitted, even}) {
    // A curve that bends sooner pulls a wrong size back, as the norm did.
    for (const float bend : {1.0F, 3.0F, 8.0F}) {
      Layers tried = start;
      if (const double error = find_gain(work, tried, repeated, bend, originals); error < least) {
        least = error;
        work.result.layers = std::move(tried);
      }
    }
  }
}

}  // namespace dyt::converter
