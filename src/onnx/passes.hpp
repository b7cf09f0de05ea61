// Runs each batch twice, side by side, from norm to norm. See Passes in convert/model.hpp.
#pragma once

#include <optional>
#include <vector>

#include "convert/convert.hpp"
#include "onnx/steps.hpp"
#include "onnx/tokens.hpp"

namespace dyt::onnx {

class Passes final : public converter::Passes {
 public:
  Passes(const Subject& subject, converter::Algebra& algebra, const std::vector<LazyBatch>& batches,
         const std::vector<graph::Stream>& streams);

  std::optional<converter::Stop> advance() override;
  void input(const Matrix& rows) override;
  void original_input(const Matrix& rows) override;
  void operand(graph::ParameterId weight, bool is_swapped, const Matrix& rows) override;
  Vector sensitivities() override;
  void set_layer(graph::ModuleId norm, const converter::Dyt& layer) override;
  void set_output(const Matrix& rows) override;

 private:
  // One forward pass. A step is run only when something is asked of it.
  struct Pass {
    Values values;
    std::size_t steps = 0;  // how many have run
    bool has_output = false;
  };

  struct Pair {
    LazyBatch make;
    Batch batch;  // without its inputs
    Pass original, converted;
    std::map<std::size_t, Shape> shapes;  // of the norms' inputs
    TokenLayout::Tokens tokens;           // at the present stop
  };

  [[nodiscard]] const NormSite& site(std::size_t step) const { return subject_.norms.found[step]; }
  void plan(const std::vector<graph::Stream>& streams);
  Values& at_stop(Pair& pair, bool is_original);
  void leave(Pass& pass, bool is_original);
  void fill(const Matrix& rows, bool is_original);

  const Subject& subject_;
  converter::Algebra& algebra_;
  std::vector<Pair> pairs_;
  std::optional<Steps> original_steps_, converted_steps_;
  // For a norm whose input the converter works out itself: an earlier one with the same shape.
  std::map<std::size_t, std::size_t> shaped_like_;
  std::map<graph::ModuleId, converter::Dyt> layers_;
  std::size_t stops_ = 0;
};

}  // namespace dyt::onnx
