#include "convert/carried_stream.hpp"

#include <algorithm>
#include <cmath>

#include "convert/massive.hpp"
#include "convert/norms.hpp"
#include "convert/tables.hpp"

namespace dyt::converter {
namespace {

// Refitting takes two thirds of the time, so it starts once a norm's output is off by this share.
constexpr double kDrift = 0.08;
// The spread of the logarithm of the wrong slopes from which a block learns to pull one back.
constexpr float kDisturbance = 0.04F;
// A writer's share of the offset is far larger than its weights, which lose bits beside it.
constexpr Regression::Penalty kOffsetPenalty{.noise = 1e-3F, .made_up = 3e-6F};
// Few tokens reach a hinge's far end. A large weight there would wreck one that goes a little past.
constexpr Regression::Penalty kSignalPenalty{.noise = 0, .made_up = 1e-3F};
// In a post-norm stream the hinges need large weights, to cancel the offset in the shortcut.
constexpr Regression::Penalty kLeakPenalty{.noise = 0, .made_up = 1e-6F};
// Each change of alpha uses up some of its slack, so it must be worth this share of the error.
constexpr double kNearlyBest = 0.03;
constexpr float kMostStretch = 1.5F;  // Beyond that the curve's bend shows.
// Of a post-norm DyT with no offset, which has to hand on the one before it unbent.
constexpr float kStraightFlatness = 1024;
// The least weight of a post-norm DyT's channel, as a share of the usual: its readers divide by it.
constexpr float kLeastWeight = 1e-3F;
constexpr double kDither = 0.25;

Matrix as_column(const Vector& values) { return Matrix::of_row(values).transposed(); }

// The output of a token with massive activations is a large offset, and a signal below its last bit
// in bfloat16. With a weight of its own, each channel rounds another way, and the readers' sums
// average that out. These steps of the golden ratio cover the range evenly.
float dither(Index channel) {
  constexpr double step = 0.6180339887498949;
  return static_cast<float>(1 + kDither * std::fmod(static_cast<double>(channel) * step, 1));
}

}  // namespace

CarriedStreamFit::CarriedStreamFit(Work& work, graph::Stream stream, Survey survey)
    : StreamFit(work, std::move(stream)),
      survey_(std::move(survey)),
      precision_(precision_for(work.options.dtype)),
      refits_(is_likely_to_drift(stream_)) {
  result_.stream = stream_;
  if (!stream_.is_post_norm) return;
  result_.channel_scales = Matrix(survey_.peaks.rows(), stream_.width);
  for (Index i = 0; i < survey_.peaks.rows(); ++i) {
    const bool is_scaled = i > 0 && has_offset(i);
    result_.channel_scales.row_range(i, 1).assign(
        Matrix::of_row(is_scaled ? scales_for_peaks(survey_.peaks[i]) : Vector(stream_.width, 1)));
  }
}

bool CarriedStreamFit::has_offset(std::size_t stage) const {
  return !stream_.is_post_norm || stage == 0 || widening_writer(stream_.stages[stage]) != nullptr;
}

void CarriedStreamFit::enter(Passes& passes, const Stop& stop) {
  Algebra& algebra = work_.algebra;
  const Norm& norm = work_.norm(stop.norm);
  result_.is_centred = norm.is_centred;
  result_.eps = norm.eps;
  x_ = work_.input(passes, stop);
  Vector sigmas = sigmas_of(algebra, norm, x_);
  result_.squares = squares_of_rows(work_, passes, stream_, norm, x_, sigmas);
  if (stream_.is_post_norm) {
    basis_ = scaled_basis(result_.channel_scales[0], Vector(stream_.width, 1));
  } else {
    basis_ = rotated_basis(work_, survey_, norm.is_centred);
    result_.encode = basis_.encode;
    result_.decode = basis_.decode;
    x_ = algebra.product(x_, transpose(basis_.encode));
  }
  result_.entrance = slope_ = slope_for(precision_.flatness * take_apart(norm).spread, sigmas);
  algebra.for_rows(x_.rows(), [&](Index i) { shift(x_[i], offset_for(slope_, sigmas[i])); });
}

void CarriedStreamFit::write(Passes& passes, const Stop& stop) {
  const Norm& norm = work_.norm(stop.norm);
  const Vector sigmas = refits_ ? sigmas_of(work_.algebra, norm, original(passes, stop)) : Vector();
  if (refits_) limit_weights_of_sinks(importance_, sigmas);
  if (refits_ && neurons_ && !norm.is_kept) follow_massive_neuron(original(passes, stop), sigmas);
  Writers writers(work_, passes, stop, stage(),
                  neurons_ ? std::span(neurons_->values()) : std::span<const Matrix>());
  writers.change_basis(basis_.encode);
  writers.write_to(x_);

  const bool is_relative = refits_ && has_offset(stage_);
  Regression regression(work_, stop, writers.inputs(),
                        is_relative ? without_massive_tokens(importance_, sigmas) : importance_,
                        neurons_ ? neurons_->ranges() : Vector());
  const auto penalty = stream_.is_post_norm ? kLeakPenalty : kSignalPenalty;
  if (refits_)
    writers.add(regression.fit(missing_signal(original(passes, stop), sigmas), penalty), x_);
  if (!has_offset(stage_)) {
    const float usual = median(sigmas);
    slope_.alpha = to_bfloat16(1 / (kStraightFlatness * usual));
    slope_ = {slope_.alpha, to_bfloat16(1 / (slope_.alpha * usual)), 0};
  } else if (!norm.is_kept) {
    regression.raise_weights(importance_);
    fit_offsets(writers, regression, norm);
    disturb(stop);
  }
  writers.store();
}

// Before the block's writer has written, so that `x_` is still the input of its DyT.
void CarriedStreamFit::follow_massive_neuron(const Matrix& original, const Vector& sigmas) {
  const std::vector<Index> tokens = massive_tokens(block_input_.sigmas, sigmas);
  if (tokens.empty()) return;
  Algebra& algebra = work_.algebra;
  const graph::Writer& writer = *widening_writer(stage());
  const Matrix y =
      stream_.is_post_norm
          ? x_
          : output_of(algebra, work_.result.layers.at(writer.block->norm), Squash::tanh, x_);
  const Matrix inputs = algebra.map(block_input_.estimate, y.rows_at(tokens));
  const Matrix outputs = original.rows_at(tokens);
  if (writer.gains) {
    const Matrix gains = work_.read(*writer.gains, 1, stream_.width);
    outputs.assign(algebra.product(outputs, Matrix::diagonal(gains[0])));
  }
  const Affine neuron = massive_neuron(work_, *writer.block, writer.linear, inputs, outputs);
  neurons_->add_logarithms(work_, y, algebra.compose(neuron, block_input_.estimate), tokens);
}

CarriedStreamFit::Parts CarriedStreamFit::take_apart(const Norm& norm) const {
  Algebra& algebra = work_.algebra;
  Parts parts{x_.copy(), Vector(x_.rows()), {}, 0};
  Vector spreads(x_.rows());
  algebra.for_rows(x_.rows(), [&](Index i) {
    parts.offsets[i] = dot(x_[i], basis_.meter);
    add_scaled(parts.signals[i], basis_.direction, -parts.offsets[i]);
    spreads[i] = std::sqrt(mean_square(parts.signals[i]));
  });
  parts.sigmas = sigmas_of(algebra, norm, algebra.product(parts.signals, transpose(basis_.decode)));
  parts.spread = std::max(median(spreads), 1e-15F);
  return parts;
}

// Where no offset will give each token its slope, the aim is that all have the same sigma.
Matrix CarriedStreamFit::missing_signal(const Matrix& original, const Vector& sigmas) const {
  Matrix missing = work_.algebra.product(original, transpose(basis_.encode));
  const float usual = median(sigmas);
  const bool equalises = !has_offset(stage_);
  work_.algebra.for_rows(x_.rows(), [&](Index i) {
    if (equalises) scale(missing[i], usual / sigmas[i]);
    add_scaled(missing[i], x_[i], -1);
    add_scaled(missing[i], basis_.direction, dot(x_[i], basis_.meter));
  });
  return missing;
}

void CarriedStreamFit::fit_offsets(Writers& writers, Regression& regression, const Norm& norm) {
  const Parts parts = take_apart(norm);
  slope_ = slope_for(precision_.flatness * parts.spread, parts.sigmas);
  if (!neurons_) fit_alpha(writers, regression, parts);
  Vector missing = offsets_for(work_.algebra, slope_, parts.signals, parts.sigmas);
  add_scaled(missing, parts.offsets, -1);
  writers.add_to_all_channels(regression.fit(as_column(missing), kOffsetPenalty), x_);
}

// Attention does not see the offset, but the next alpha multiplies it. So alpha decides how much of
// a token's old scale carries over, and is fitted as the offset's coefficient.
void CarriedStreamFit::fit_alpha(const Writers& writers, Regression& regression,
                                 const Parts& parts) {
  const Matrix both(x_.rows(), 2);
  for (Index i = 0; i < both.rows(); ++i) {
    both[i][0] = offset_for(slope_, parts.sigmas[i]);
    both[i][1] = parts.offsets[i];
  }
  both.add(work_.algebra.map(regression.fit(both), writers.inputs()), -1);
  // Of what the writers' inputs leave unexplained.
  double wanted = 0, present = 0, product = 0;
  for (Index i = 0; i < both.rows(); ++i) {
    wanted += importance_[i] * both[i][0] * both[i][0];
    present += importance_[i] * both[i][1] * both[i][1];
    product += importance_[i] * both[i][0] * both[i][1];
  }
  if (!(present > 0)) return;
  const double best = product / present;
  const double leeway = std::sqrt(kNearlyBest * std::max(wanted - product * best, 0.0) / present);
  const auto stretch = static_cast<float>(std::clamp(1.0, best - leeway, best + leeway));
  slope_ =
      with_alpha(slope_, slope_.alpha * std::clamp(stretch, 1 / precision_.slack, kMostStretch));
}

// The first batch stays as the converted model would have it, for the front end to check.
void CarriedStreamFit::disturb(const Stop& stop) {
  if (stream_.is_post_norm || is_last_stage()) return;
  if (widening_writer(stream_.stages[stage_ + 1]) == nullptr) return;
  std::normal_distribution<float> noise(0, offset_to_divide(slope_, kDisturbance));
  const Index length = run_length(stop);
  for (Index i = stop.first_rows; i < x_.rows(); ++i) {
    if (i / length % 2 == 1) shift(x_[i], noise(work_.random));
  }
}

StreamFit::Output CarriedStreamFit::replace(Passes& passes, const Stop& stop) {
  Algebra& algebra = work_.algebra;
  const Norm& norm = work_.norm(stop.norm);
  const bool is_last = is_last_stage() && stop.norm == stage().norms.back().module;
  if (norm.is_kept) {
    Output output = keep(norm);
    if (is_last) work_.result.carried.push_back(result_);
    return output;
  }

  const Dyt layer = layer_for(norm);
  const Matrix y = output_of(algebra, layer, Squash::tanh, x_);
  const Affine bare = to_bare(layer);
  Affine to_normalised = algebra.compose({basis_.decode, Vector(stream_.width)}, bare);
  const graph::Writer* next =
      is_last_stage() ? nullptr : widening_writer(stream_.stages[stage_ + 1]);
  const bool starts_block = next != nullptr && next->block && next->block->norm == stop.norm;
  if (starts_block) {
    neurons_.emplace(*next->block);
    const Affine to_offset = algebra.compose({Matrix::of_row(basis_.meter), Vector(1)}, bare);
    neurons_->add_offset_hinges(work_, y, to_offset);
    if (next->block->up && !stream_.is_post_norm) neurons_->add_probes(work_, y, to_normalised);
  }
  refits_ = refits_ || has_drifted(passes, stop, to_normalised, y);
  if (refits_) {
    const Matrix wanted = original(passes, stop).copy();
    normalise(algebra, norm, wanted);
    refit_estimate(work_, stop, to_normalised, y, wanted, importance_);
  }
  const Affine estimate = with_affine(to_normalised, norm);
  work_.add_result(stop.norm, layer);
  if (starts_block && refits_) {
    block_input_ = {estimate, stream_.is_post_norm
                                  ? Vector()
                                  : sigmas_of(algebra, norm, original(passes, stop))};
  }

  if (is_last) {
    result_.exit = estimate;
    work_.result.carried.push_back(result_);
    return {algebra.map(estimate, y), std::nullopt};
  }
  if (stream_.is_post_norm) {
    x_ = y;
    Vector leak(stream_.width, 1);  // what the offset has become in the shortcut
    for (Index c = 0; c < stream_.width && !has_offset(stage_ + 1); ++c) {
      leak[c] = basis_.direction[c] * layer.weight[c] / slope_.gain;
    }
    basis_ = scaled_basis(result_.channel_scales[static_cast<Index>(stage_) + 1], std::move(leak));
  }
  return {algebra.map(estimate, y), estimate};
}

// It measures sigma anyway, and sets the offset as for a DyT whose alpha suits the next stage.
StreamFit::Output CarriedStreamFit::keep(const Norm& norm) {
  const Parts parts = take_apart(norm);
  const float growth = is_last_stage() ? 1 : survey_.sigmas[stage_ + 1] / survey_.sigmas[stage_];
  result_.kept[norm.module] = slope_ =
      slope_for(precision_.flatness * parts.spread * growth, parts.sigmas);
  x_ = parts.signals;
  const Matrix decoded = work_.algebra.product(x_, transpose(basis_.decode));
  for (Index i = 0; i < x_.rows(); ++i) shift(x_[i], offset_for(slope_, parts.sigmas[i]));
  return {output_of(work_.algebra, norm, decoded), std::nullopt};
}

// A post-norm DyT's output is the shortcut too, so it has the norm's weight and bias.
Dyt CarriedStreamFit::layer_for(const Norm& norm) const {
  Dyt layer{slope_.alpha, slope_.shift, Vector(stream_.width), Vector(stream_.width)};
  const auto stage = static_cast<Index>(stage_);
  const float least = kLeastWeight * std::sqrt(mean_square(norm.weight)) + 1e-20F;
  for (Index c = 0; c < stream_.width; ++c) {
    float weight = dither(c);
    float bias = 0;
    if (stream_.is_post_norm && !is_last_stage()) {
      const float next = result_.channel_scales[stage + 1][c];
      weight = std::copysign(std::max(std::abs(norm.weight[c]), least), norm.weight[c]) * next /
               result_.channel_scales[stage][c];
      bias = norm.bias[c] * next;
    }
    layer.weight[c] = to_bfloat16(weight * slope_.gain);
    layer.bias[c] = to_bfloat16(bias - layer.weight[c] * std::tanh(double{slope_.shift}));
  }
  return layer;
}

// From the layer's output to gain * (tanh(alpha * x + shift) - tanh(shift)).
Affine CarriedStreamFit::to_bare(const Dyt& layer) const {
  Affine bare = Affine::zeros(stream_.width, stream_.width);
  for (Index c = 0; c < stream_.width; ++c) {
    const double weight = layer.weight[c];
    bare.weight[c][c] = static_cast<float>(slope_.gain / weight);
    bare.bias[c] = static_cast<float>(-slope_.gain *
                                      (layer.bias[c] / weight + std::tanh(double{slope_.shift})));
  }
  return bare;
}

// Judged on the first batch, so that the original need not run on the others.
bool CarriedStreamFit::has_drifted(Passes& passes, const Stop& stop, const Affine& to_normalised,
                                   const Matrix& y) {
  const Matrix errors = work_.original_input(passes, stop, stop.first_rows);
  normalise(work_.algebra, work_.norm(stop.norm), errors);
  errors.add(work_.algebra.map(to_normalised, y.row_range(0, stop.first_rows)), -1);
  double total = 0;
  double weights = 0;
  for (Index i = 0; i < errors.rows(); ++i) {
    total += importance_[i] * mean_square(errors[i]);
    weights += importance_[i];
  }
  return total > kDrift * kDrift * weights;
}

void CarriedStreamFit::after_readers() {
  if (neurons_) neurons_->store(work_);
  neurons_.reset();
}

}  // namespace dyt::converter
