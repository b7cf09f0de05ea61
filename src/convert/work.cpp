#include "convert/work.hpp"

namespace dyt::converter {

Work::Work(Model& front_end, Algebra& products, const Options& chosen)
    : model(front_end), algebra(products), options(chosen) {
  for (const Norm& each : model.norms()) norms_[each.module] = &each;
}

Matrix Work::input(Passes& passes, const Stop& stop) const {
  Matrix rows(stop.rows, std::ssize(norm(stop.norm).weight));
  passes.input(rows);
  require_finite(rows, stop.norm);
  return rows;
}

Matrix Work::original_input(Passes& passes, const Stop& stop, Index rows) const {
  Matrix values(rows, std::ssize(norm(stop.norm).weight));
  passes.original_input(values);
  require_finite(values, stop.norm);
  return values;
}

void Work::require_finite(const Matrix& rows, ModuleId module) const {
  if (is_finite(rows)) return;
  throw std::invalid_argument("the input of " + graph::name_of(model.graph(), module) +
                              " has a NaN, an infinity or a value past 1e19; check the batches, "
                              "and run the model in float32 if it overflows in half precision");
}

Matrix Work::read(ParameterId parameter, Index rows, Index columns) {
  Matrix values(rows, columns);
  model.read(parameter, values);
  return values;
}

Affine& Work::layer(const graph::Linear& linear) {
  if (!changed_.contains(linear.weight)) {
    Affine values{linear.is_transposed
                      ? read(linear.weight, linear.inputs, linear.outputs).transposed()
                      : read(linear.weight, linear.outputs, linear.inputs),
                  Vector(linear.outputs)};
    if (linear.bias) add_scaled(values.bias, read(*linear.bias, 1, linear.outputs)[0], 1);
    changed_[linear.weight] = {linear, std::move(values)};
  }
  return changed_[linear.weight].second;
}

void Work::write_layers() {
  for (const auto& [weight, change] : changed_) model.write(change.first, change.second);
  changed_.clear();
}

Affine Work::remembered(Index outputs, Index inputs, const std::function<Affine()>& fit) {
  const Matrix packed(outputs, inputs + 1);  // The last column is the bias.
  const Index number = regressions_++;
  if (model.recall(number, packed)) {
    return {packed.column_range(0, inputs).copy(), packed.column(inputs)};
  }
  Affine fitted = fit();
  packed.column_range(0, inputs).assign(fitted.weight);
  for (Index i = 0; i < outputs; ++i) packed[i][inputs] = fitted.bias[i];
  model.remember(number, packed);
  return fitted;
}

void Work::add_result(ModuleId module, Dyt layer) {
  result.layers[module] = std::move(layer);
  if (options.progress) options.progress(std::ssize(result.layers));
}

}  // namespace dyt::converter
