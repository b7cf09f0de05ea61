#include "onnx/passes.hpp"

#include <algorithm>
#include <utility>

#include "convert/norms.hpp"

namespace dyt::onnx {
namespace {

using converter::Unsuitable;

// The row of `x` that broadcasting to `shape` puts at a place.
Index broadcast_from(const Shape& own, const Shape& shape, Index place) {
  Index row = 0, stride = 1;
  for (std::size_t back = 1; back <= own.size(); ++back) {
    const Index size = own[own.size() - back];
    const Index whole = back <= shape.size() ? shape[shape.size() - back] : 1;
    if (size != whole && size != 1)
      throw Unsuitable("a table is looked up for other tokens than the first norm's");
    row += place % whole % size * stride;
    place /= whole;
    stride *= size;
  }
  return row;
}

Shape without_channels(const Shape& shape) { return {shape.begin(), shape.end() - 1}; }

}  // namespace

Passes::Passes(const Subject& subject, converter::Algebra& algebra,
               const std::vector<LazyBatch>& batches, const std::vector<graph::Stream>& streams)
    : subject_(subject), algebra_(algebra) {
  for (const LazyBatch& make : batches) pairs_.emplace_back().make = make;
  plan(streams);
}

void Passes::plan(const std::vector<graph::Stream>& streams) {
  std::vector<Goal> goals;
  std::map<graph::ModuleId, std::size_t> step_of;
  for (const NormSite& each : subject_.norms.found) {
    step_of[each.norm.module] = goals.size();
    goals.push_back({{each.input}, each.output});
  }
  original_steps_.emplace(subject_.network, goals);

  const std::vector<Slot>& slots = subject_.recording.slots;
  for (const graph::Stream& stream : streams) {
    const std::size_t first = step_of.at(stream.stages[0].norms[0].module);
    for (const graph::Stage& stage : stream.stages) {
      for (const graph::StreamNorm& norm : stage.norms) {
        const std::size_t step = step_of.at(norm.module);
        const Network& network = subject_.network;
        if (step != first && network.shape(site(step).input) == network.shape(site(first).input)) {
          shaped_like_[step] = first;
          goals[step].wanted.clear();
        }
      }
      Names& wanted = goals[step_of.at(stage.norms[0].module)].wanted;
      for (const graph::Writer& writer : stage.writers)
        wanted.push_back(slots[writer.linear.weight].operand);
    }
    for (const graph::Table& table : stream.tables)
      goals[first].wanted.push_back(slots[table.weight].operand);
    std::erase(goals[first].wanted, "");
  }
  converted_steps_.emplace(subject_.network, goals);
}

// Gives the norm after the last step that ran its output, and drops what is then of no use.
void Passes::leave(Pass& pass, bool is_original) {
  const std::size_t step = pass.steps - 1;
  const NormSite& norm = site(step);
  if (!pass.has_output) {
    const Tensor& x = pass.values.at(norm.input);
    const Matrix rows(x.size() / x.shape.back(), x.shape.back());
    std::ranges::copy(x.as<float>(), rows.data());
    const auto layer = is_original ? layers_.end() : layers_.find(norm.norm.module);
    pass.values[norm.output] = Tensor::sharing(
        layer == layers_.end() ? converter::output_of(algebra_, norm.norm, rows)
                               : converter::output_of(algebra_, layer->second, Squash::tanh, rows),
        x.shape);
  }
  pass.has_output = true;
  (is_original ? original_steps_ : converted_steps_)->finish(step, pass.values);
}

Values& Passes::at_stop(Pair& pair, bool is_original) {
  Pass& pass = is_original ? pair.original : pair.converted;
  if (pass.steps == 0) {
    pair.batch = pair.make();
    pass.values = std::exchange(pair.batch.inputs, {});
  }
  for (; pass.steps < stops_; ++pass.steps) {
    if (pass.steps > 0) leave(pass, is_original);
    (is_original ? original_steps_ : converted_steps_)->run(pass.steps, pass.values);
    pass.has_output = false;
  }
  return pass.values;
}

std::optional<converter::Stop> Passes::advance() {
  if (stops_ == subject_.norms.found.size()) return std::nullopt;
  const std::size_t step = stops_++;
  const TokenLayout layout(subject_, site(step));
  converter::Stop stop{site(step).norm.module};
  for (Pair& pair : pairs_) {
    const auto like = shaped_like_.find(step);
    pair.shapes[step] = like == shaped_like_.end() ? at_stop(pair, false).at(site(step).input).shape
                                                   : pair.shapes.at(like->second);
    pair.tokens = layout.of(pair.batch, pair.shapes[step]);
    stop.rows += std::ssize(pair.tokens.rows);
    stop.examples += std::ssize(pair.tokens.counts);
  }
  stop.first_rows = std::ssize(pairs_[0].tokens.rows);
  return stop;
}

void Passes::fill(const Matrix& rows, bool is_original) {
  const std::size_t step = stops_ - 1;
  Index next = 0;
  for (Pair& pair : pairs_) {
    if (next == rows.rows()) break;
    const Tensor& x = at_stop(pair, is_original).at(site(step).input);
    if (x.shape != pair.shapes[step]) {
      throw Unsuitable("the tokens that reach " + site(step).name +
                       " depend on the values before it");
    }
    for (const Index row : pair.tokens.rows) {
      std::copy_n(&x.as<float>()[row * rows.columns()], rows.columns(), rows[next++].begin());
    }
  }
}

void Passes::input(const Matrix& rows) { fill(rows, false); }
void Passes::original_input(const Matrix& rows) { fill(rows, true); }

void Passes::operand(graph::ParameterId weight, bool is_swapped, const Matrix& rows) {
  const Slot& slot = subject_.recording.slots[weight];
  Index next = 0;
  for (Pair& pair : pairs_) {
    const Shape tokens = without_channels(pair.shapes[stops_ - 1]);
    if (slot.operand.empty()) {  // Each row of the constant is a position's.
      const Shape own = without_channels(subject_.network.shape(slot.constant));
      for (const Index row : pair.tokens.rows)
        rows[next++][0] = static_cast<float>(broadcast_from(own, tokens, row));
      continue;
    }
    Values& values = at_stop(pair, false);
    const bool is_table = !is_real(values.at(slot.operand).type);
    const Tensor x = values.at(slot.operand).to(kFloat);
    const Index count = element_count(tokens);
    const bool is_whole = x.size() == count * rows.columns();
    if (!is_whole && !is_table) {
      throw Unsuitable("a layer that writes to the stream sees other tokens than " +
                       site(stops_ - 1).name);
    }
    const Index inner = tokens.size() == 2 ? tokens[1] : count / pair.batch.rows;
    for (const Index row : pair.tokens.rows) {
      const Index from = !is_whole    ? broadcast_from(x.shape, tokens, row)
                         : is_swapped ? row % inner * (count / inner) + row / inner
                                      : row;
      std::copy_n(&x.as<float>()[from * rows.columns()], rows.columns(), rows[next++].begin());
    }
    // It is several times as wide as the stream, so it must not wait for the other batches.
    if (!is_table && !converted_steps_->is_needed_after(stops_ - 1, slot.operand))
      values.erase(slot.operand);
  }
}

// No gradient can be had here. Where the model's users read only its first token, that counts as
// much as all the others together.
Vector Passes::sensitivities() {
  Vector weights;
  if (!subject_.is_read_at_first_token) return weights;
  for (const Pair& pair : pairs_) {
    for (const Index count : pair.tokens.counts) {
      for (Index i = 0; i < count; ++i) weights.push_back(static_cast<float>(i == 0 ? count : 1));
    }
  }
  return weights;
}

void Passes::set_layer(graph::ModuleId norm, const converter::Dyt& layer) { layers_[norm] = layer; }

void Passes::set_output(const Matrix& rows) {
  Index next = 0;
  for (Pair& pair : pairs_) {
    const Tensor& y = at_stop(pair, false)[site(stops_ - 1).output] =
        Tensor::zeros(kFloat, pair.shapes[stops_ - 1]);
    for (const Index row : pair.tokens.rows)
      std::ranges::copy(rows[next++], &y.as<float>()[row * rows.columns()]);
    pair.converted.has_output = true;
    leave(pair.converted, false);
  }
}

}  // namespace dyt::onnx
