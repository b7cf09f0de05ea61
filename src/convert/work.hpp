// What the steps of one conversion share.
#pragma once

#include <map>
#include <random>

#include "convert/convert.hpp"

namespace dyt::converter {

class Work {
 public:
  Work(Model& front_end, Algebra& products, const Options& chosen);

  [[nodiscard]] const Norm& norm(ModuleId module) const { return *norms_.at(module); }

  // The norm's input at a stop. They throw if it is not finite.
  Matrix input(Passes& passes, const Stop& stop) const;
  Matrix original_input(Passes& passes, const Stop& stop, Index rows) const;

  Matrix read(ParameterId parameter, Index rows, Index columns);

  // A linear layer as it has been changed so far. `write_layers` hands all those to the model.
  Affine& layer(const graph::Linear& linear);
  void write_layers();

  // The result of `fit`, or the one that the model remembers from an interrupted run.
  Affine remembered(Index outputs, Index inputs, const std::function<Affine()>& fit);

  void add_result(ModuleId module, Dyt layer);

  Model& model;
  Algebra& algebra;
  const Options& options;
  std::mt19937 random{0};
  Conversion result;

 private:
  void require_finite(const Matrix& rows, ModuleId module) const;

  std::map<ModuleId, const Norm*> norms_;
  std::map<ParameterId, std::pair<graph::Linear, Affine>> changed_;
  Index regressions_ = 0;
};

}  // namespace dyt::converter
