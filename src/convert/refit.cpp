#include "convert/refit.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "convert/large_neurons.hpp"

namespace dyt::converter {
namespace {

// As shares of the mean. A wider range would leave too few examples in effect.
constexpr double kLeastWeightOfAToken = 0.2;
constexpr double kMostWeightOfAToken = 100;
constexpr float kMassive = 2, kSink = 4;  // times the median sigma

}  // namespace

Vector importance(Passes& passes, const Stop& stop) {
  Vector weights = passes.sensitivities();
  const double mean =
      std::accumulate(weights.begin(), weights.end(), 0.0) / static_cast<double>(stop.rows);
  if (std::ssize(weights) != stop.rows || !(mean > 0 && std::isfinite(mean))) {
    weights.assign(stop.rows, 1);
    return weights;
  }
  for (float& weight : weights) {
    weight =
        static_cast<float>(std::clamp(weight / mean, kLeastWeightOfAToken, kMostWeightOfAToken));
  }
  return weights;
}

Vector without_massive_tokens(Vector weights, const Vector& sigmas) {
  const float limit = kMassive * median(sigmas);
  for (std::size_t i = 0; i < weights.size(); ++i) {
    if (sigmas[i] > limit) weights[i] *= (limit / sigmas[i]) * (limit / sigmas[i]);
  }
  return weights;
}

void limit_weights_of_sinks(Vector& weights, const Vector& sigmas) {
  const float limit = kSink * median(sigmas);
  for (std::size_t i = 0; i < weights.size(); ++i) {
    if (sigmas[i] > limit) weights[i] = std::min(weights[i], 1.0F);
  }
}

const graph::Writer* widening_writer(const graph::Stage& stage) {
  const auto found = std::ranges::find_if(
      stage.writers, [](const graph::Writer& writer) { return writer.block.has_value(); });
  return found == stage.writers.end() ? nullptr : &*found;
}

Writers::Writers(Work& work, Passes& passes, const Stop& stop, const graph::Stage& stage,
                 std::span<const Matrix> added)
    : work_(work), stage_(stage) {
  for (const Matrix& group : added) added_ += group.columns();
  const Index channels = stage.writers.front().linear.outputs;
  Index width = added_;
  for (const graph::Writer& writer : stage.writers) width += writer.linear.inputs;
  inputs_ = Matrix(stop.rows, width);
  map_ = Affine::zeros(channels, width);

  Index first = 0;
  for (const graph::Writer& writer : stage.writers) {
    const Index count = writer.linear.inputs;
    passes.operand(writer.linear.weight, writer.is_swapped, inputs_.column_range(first, count));
    Vector factors(channels, static_cast<float>(writer.factor));
    if (writer.gains) {  // They would not commute with a change of basis, so they become ones.
      const Matrix gains = work.read(*writer.gains, 1, channels);
      for (Index c = 0; c < channels; ++c) factors[c] *= gains[0][c];
      work.model.write(*writer.gains, Matrix::of_row(Vector(channels, 1)));
    }
    const Affine& old = work.layer(writer.linear);
    const Matrix part = map_.weight.column_range(first, count);
    part.assign(old.weight);
    part.scale_rows(factors);
    for (Index c = 0; c < channels; ++c) map_.bias[c] += factors[c] * old.bias[c];
    first += count;
  }
  for (const Matrix& group : added) {
    inputs_.column_range(first, group.columns()).assign(group);
    first += group.columns();
  }
}

void Writers::change_basis(const Matrix& encode) {
  map_ = work_.algebra.compose({encode, Vector(encode.rows())}, map_);
}

void Writers::centre() {
  const auto channels = static_cast<float>(map_.bias.size());
  Vector total(map_.weight.columns());
  for (Index c = 0; c < map_.weight.rows(); ++c) add_scaled(total, map_.weight[c], 1);
  for (Index c = 0; c < map_.weight.rows(); ++c) add_scaled(map_.weight[c], total, -1 / channels);
  shift(map_.bias, -sum(map_.bias) / channels);
}

bool Writers::shrink_large_neurons(const Matrix& input) {
  const graph::Writer& writer = *widening_writer(stage_);
  Index first = 0;
  for (const graph::Writer* each = stage_.writers.data(); each != &writer; ++each) {
    first += each->linear.inputs;
  }
  return converter::shrink_large_neurons(work_, *writer.block, input,
                                         inputs_.column_range(first, writer.linear.inputs),
                                         map_.weight.column_range(first, writer.linear.inputs));
}

void Writers::write_to(const Matrix& stream) const { work_.algebra.add_map(map_, inputs_, stream); }

void Writers::add(const Affine& change, const Matrix& stream) {
  map_.add(change);
  work_.algebra.add_map(change, inputs_, stream);
}

void Writers::add_to_all_channels(const Affine& change, const Matrix& stream) {
  for (Index c = 0; c < map_.weight.rows(); ++c) add_scaled(map_.weight[c], change.weight[0], 1);
  shift(map_.bias, change.bias[0]);
  work_.algebra.for_rows(stream.rows(), [&](Index i) {
    shift(stream[i], dot(inputs_[i], change.weight[0]) + change.bias[0]);
  });
}

void Writers::store() {
  const Index channels = map_.weight.rows();
  Index first = 0;
  for (const graph::Writer& writer : stage_.writers) {
    const Index count = writer.linear.inputs;
    const Index more = &writer == widening_writer(stage_) ? added_ : 0;
    Affine& layer = work_.layer(writer.linear);
    layer = {Matrix(channels, count + more), first == 0 ? map_.bias : Vector(channels)};
    layer.weight.column_range(0, count).assign(map_.weight.column_range(first, count));
    layer.weight.column_range(count, more)
        .assign(map_.weight.column_range(inputs_.columns() - more, more));
    layer.weight.scale(static_cast<float>(1 / writer.factor));
    scale(layer.bias, static_cast<float>(1 / writer.factor));
    first += count;
  }
}

void refit_estimate(Work& work, const Stop& stop, Affine& estimate, const Matrix& y,
                    const Matrix& wanted, Vector weights) {
  wanted.scale(-1);
  work.algebra.add_map(estimate, y, wanted);
  wanted.scale(-1);
  estimate.add(Regression(work, stop, y, std::move(weights)).fit(wanted));
}

void rewrite_readers(Work& work, const graph::StreamNorm& norm, const Affine& estimate) {
  for (const graph::Reader& reader : norm.readers) {
    Affine scaled = estimate;
    scale(scaled.bias, static_cast<float>(reader.factor));
    Affine& layer = work.layer(reader.linear);
    layer = work.algebra.compose(layer, scaled);
  }
}

}  // namespace dyt::converter
