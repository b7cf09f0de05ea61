#include "convert/even_stream.hpp"

#include <algorithm>
#include <cmath>

#include "convert/curves.hpp"
#include "convert/norms.hpp"

namespace dyt::converter {
namespace {

// 1 / alpha, in root mean squares of the usual token. Integer runtimes round a tanh to steps of
// 1/128, so a flatter curve would leave the signal few of them, and a steeper one would bend it.
constexpr float kPreNormFlatness = 3;
constexpr float kPostNormFlatness = 5;  // Its shortcut is bent again by each DyT.
// In a post-norm stream, a channel's largest value may be this many times the usual spread.
constexpr float kHighestValue = 16;
constexpr float kSpreadOfMedian = 1.48F;  // a normal distribution's, over its median deviation
constexpr float kLargestScale = 8;  // A channel that hardly varies on the data may do so later.

}  // namespace

bool can_be_evened(const Work& work, const graph::Stream& stream) {
  const bool is_centred = work.norm(stream.stages[0].norms[0].module).is_centred;
  for (const graph::Stage& stage : stream.stages) {
    for (const graph::StreamNorm& each : stage.norms) {
      const Norm& norm = work.norm(each.module);
      if (norm.is_kept || norm.is_centred != is_centred) return false;
    }
  }
  return stream.width >= kNarrowestWidth;
}

EvenStreamFit::EvenStreamFit(Work& work, graph::Stream stream, Survey survey)
    : StreamFit(work, std::move(stream)), survey_(std::move(survey)), result_{stream_, {}, {}} {}

void EvenStreamFit::enter(Passes& passes, const Stop& stop) {
  x_ = work_.input(passes, stop);
  if (stream_.is_post_norm) return;
  basis_ = rotated_basis(work_, survey_, work_.norm(stop.norm).is_centred);
  result_.encode = basis_.encode;
  x_ = work_.algebra.product(x_, transpose(basis_.encode));
}

void EvenStreamFit::write(Passes& passes, const Stop& stop) {
  Algebra& algebra = work_.algebra;
  const Norm& norm = work_.norm(stop.norm);
  Writers writers(work_, passes, stop, stage(), {});
  if (!stream_.is_post_norm) {
    writers.change_basis(basis_.encode);
  } else if (norm.is_centred && refits()) {
    writers.centre();
  }
  Matrix missing;
  if (refits()) {
    missing = with_one_sigma(algebra, norm, original(passes, stop));
    if (!stream_.is_post_norm) missing = algebra.product(missing, transpose(basis_.encode));
  } else if (block_input_.rows() > 0) {
    writers.write_to(missing = x_.copy());
  }
  const bool has_shrunk = block_input_.rows() > 0 && writers.shrink_large_neurons(block_input_);
  block_input_ = {};
  writers.write_to(x_);
  if (refits() || has_shrunk) {
    missing.add(x_, -1);
    writers.add(Regression(work_, stop, writers.inputs(), importance_).fit(missing), x_);
  }
  if (stream_.is_post_norm) standardise(writers);
  writers.store();
}

// The shortcut of a post-norm stream passes through each DyT, so it cannot be rotated. But each
// channel can be centred and scaled, by the writers and by the DyT that gives the shortcut.
void EvenStreamFit::standardise(Writers& writers) {
  Affine change = Affine::zeros(stream_.width, writers.inputs().columns());
  Vector scales(stream_.width);
  work_.algebra.for_rows(stream_.width, [&](Index c) {
    Vector values = x_.column(c);
    change.bias[c] = -median(values);
    for (float& value : values) value = std::abs(value + change.bias[c]);
    // Not the root mean square: the few tokens with massive activations should saturate the tanh.
    scales[c] =
        std::max(kSpreadOfMedian * median(values), std::ranges::max(values) / kHighestValue);
  });
  const float usual = std::max(median(scales), 1e-15F);
  for (float& value : scales) value = std::min(usual / value, kLargestScale);
  writers.add(change, x_);
  writers.change_basis(Matrix::diagonal(scales));
  x_ = work_.algebra.product(x_, Matrix::diagonal(scales));

  auto& [before, estimate] = waiting_.back();
  Dyt& shortcut = work_.result.layers.at(before->module);
  for (Index c = 0; c < stream_.width; ++c) {
    shortcut.weight[c] *= scales[c];
    shortcut.bias[c] *= scales[c];
    scales[c] = 1 / scales[c];
  }
  estimate.weight = work_.algebra.product(estimate.weight, Matrix::diagonal(scales));
}

Dyt EvenStreamFit::layer_that_gives(const Matrix& wanted) const {
  Vector spreads(x_.rows());
  work_.algebra.for_rows(x_.rows(), [&](Index i) { spreads[i] = std::sqrt(mean_square(x_[i])); });
  const float flatness = stream_.is_post_norm ? kPostNormFlatness : kPreNormFlatness;
  const float alpha = 1 / (flatness * std::max(median(spreads), 1e-15F));
  return fit_channels(work_, alpha, {{x_, wanted}},
                      refits() ? Fitting::least_squares : Fitting::moments);
}

StreamFit::Output EvenStreamFit::replace(Passes& passes, const Stop& stop) {
  Algebra& algebra = work_.algebra;
  const Norm& norm = work_.norm(stop.norm);
  const Matrix theirs = output_of(algebra, norm, original(passes, stop));
  Matrix wanted = theirs;
  Affine estimate{Matrix::diagonal(Vector(stream_.width, 1)), Vector(stream_.width)};
  if (!stream_.is_post_norm) {
    wanted = original(passes, stop).copy();
    normalise(algebra, norm, wanted);
    wanted = algebra.product(wanted, transpose(basis_.encode));
    estimate = with_affine(Affine{basis_.decode, Vector(stream_.width)}, norm);
  }
  const Dyt layer = layer_that_gives(wanted);
  const Matrix y = output_of(algebra, layer, work_.options.squash, x_);
  work_.add_result(stop.norm, layer);

  const bool is_last = is_last_stage() && stop.norm == stage().norms.back().module;
  if (stream_.is_post_norm) x_ = y;
  if (refits() && !(stream_.is_post_norm && is_last)) {
    refit_estimate(work_, stop, estimate, y, theirs, importance_);
  }
  const Matrix rows = algebra.map(estimate, y);
  const auto* next = is_last_stage() ? nullptr : widening_writer(stream_.stages[stage_ + 1]);
  if (next != nullptr && next->block->norm == stop.norm) block_input_ = rows.copy();
  if (!is_last) return {rows, estimate};
  if (!stream_.is_post_norm) result_.exit = estimate;
  work_.result.evened.push_back(result_);
  return {rows, std::nullopt};
}

}  // namespace dyt::converter
