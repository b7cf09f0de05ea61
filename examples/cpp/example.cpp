// The whole method with no Python: start a layer by the recipe, run it both ways, watch its input,
// and fit a DyT to a LayerNorm.
#include <cmath>
#include <cstdio>
#include <dyt/dyt.hpp>
#include <exception>
#include <random>
#include <span>
#include <vector>

namespace {

using Floats = std::vector<float>;

constexpr dyt::Shape kShape{.rows = 512, .channels = 256};

// Tokens of unequal sizes, as in a transformer's residual stream.
Floats make_tokens() {
  std::mt19937 random(0);
  std::normal_distribution<float> normal;
  Floats x;
  for (int row = 0; row < kShape.rows; ++row) {
    const float size = 3 * std::exp(0.2F * normal(random));
    for (int channel = 0; channel < kShape.channels; ++channel) x.push_back(size * normal(random));
  }
  return x;
}

Floats layer_norm(Floats x) {
  for (int row = 0; row < kShape.rows; ++row) {
    const auto token = std::span(x).subspan(row * kShape.channels, kShape.channels);
    float mean = 0, variance = 0;
    for (const float value : token) mean += value / kShape.channels;
    for (const float value : token) variance += (value - mean) * (value - mean) / kShape.channels;
    for (float& value : token) value = (value - mean) / std::sqrt(variance + 1e-5F);
  }
  return x;
}

// The layer's mean squared error, and in dy its gradient.
double squared_error(const dyt::Layer<float>& layer, const Floats& x, const Floats& target,
                     Floats& dy, const dyt::ThreadPool& pool) {
  Floats y(x.size());
  dyt::forward(layer, kShape, x, y, pool.executor());
  const auto count = static_cast<float>(y.size());
  double error = 0;
  for (std::size_t i = 0; i < y.size(); ++i) {
    error += (y[i] - target[i]) * (y[i] - target[i]) / count;
    dy[i] = 2 * (y[i] - target[i]) / count;
  }
  return error;
}

void start_and_train(const Floats& x, const Floats& target, const dyt::ThreadPool& pool) {
  const dyt::Stream stream{.width = kShape.channels, .depth = 12, .reads_tokens = true};
  const dyt::Start start =
      dyt::starting_values(dyt::Recipe::automatic, stream, {.role = dyt::Role::attention});
  std::printf("recipe: alpha %.3f, weight %.2f, embedding scale %.0f\n", start.alpha, start.weight,
              dyt::stream_scale(dyt::Recipe::automatic, stream));

  const Floats weight(kShape.channels, static_cast<float>(start.weight));
  dyt::Layer<float> layer{.alpha = static_cast<float>(start.alpha), .weight = weight};
  Floats dy(x.size()), dx(x.size());
  dyt::Gradients<float> gradients;  // alpha's alone, since weight and bias are left empty
  dyt::Workspace workspace(kShape.channels);
  const double before = squared_error(layer, x, target, dy, pool);
  double after = before;
  for (int step = 0; step < 20; ++step) {
    dyt::backward(layer, kShape, x, dy, dx, gradients, workspace, pool.executor());
    layer.alpha -= 2e-4F * gradients.alpha;
    after = squared_error(layer, x, target, dy, pool);
  }
  std::printf("layer: 20 steps on alpha take the error from %.3f to %.3f\n", before, after);

  dyt::Activity activity;
  activity.add(kShape, x, layer.alpha);
  std::printf("statistics: std %.2f, saturated share %.3f\n", activity.standard_deviation(),
              activity.saturated_share());
}

void fit_to_the_norm(const Floats& x, const Floats& target, const dyt::ThreadPool& pool) {
  dyt::Curve curve(dyt::Norm::layernorm, kShape.channels);
  curve.add(kShape, x, {.executor = pool.executor()});  // any number of batches
  const dyt::LayerFit fit = curve.fit_layer();

  const Floats weight(fit.weight.begin(), fit.weight.end());
  const Floats bias(fit.bias.begin(), fit.bias.end());
  const dyt::Layer<float> layer{static_cast<float>(fit.alpha), weight, bias};
  Floats dy(x.size());
  std::printf("fit: alpha %.3f, error %.3f foretold and %.3f measured\n", fit.alpha, fit.error,
              squared_error(layer, x, target, dy, pool));
}

}  // namespace

int main() try {
  std::printf("dyt %s on %s\n", dyt_version(), dyt_backend());
  const dyt::ThreadPool pool;
  const Floats x = make_tokens();
  const Floats target = layer_norm(x);
  start_and_train(x, target, pool);
  fit_to_the_norm(x, target, pool);
} catch (const std::exception& error) {
  std::fprintf(stderr, "example: %s\n", error.what());
  return 1;
}
