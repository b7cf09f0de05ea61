// Fits a DyT's curve from what it receives in the converted model to what its norm gave.
#pragma once

#include <set>
#include <vector>

#include "convert/work.hpp"
#include "dyt/fit.hpp"

namespace dyt::converter {

enum class Fitting : std::uint8_t {
  moments,        // Each channel gets the mean and the variance of the norm's output.
  least_squares,  // See Options::shrinks.
};

// The DyT with this alpha whose channels best take the first of each pair to the second.
Dyt fit_channels(Work& work, float alpha, const std::vector<std::pair<Matrix, Matrix>>& pairs,
                 Fitting fitting);

class CurveFit {
 public:
  CurveFit(Work& work, const Norm& norm, Fitting fitting);

  void add(const Matrix& x, const Matrix& original);
  [[nodiscard]] Dyt layer() const;

 private:
  Work& work_;
  const Norm& norm_;
  Fitting fitting_;
  Curve curve_;
  std::vector<std::pair<Matrix, Matrix>> rows_;  // for least squares: x, and the norm's output
};

// The norms that lie on no stream. One may run many times in a pass, or in only some passes.
class LoneNorms {
 public:
  explicit LoneNorms(Work& work) : work_(work) {}

  void visit(Passes& passes, const Stop& stop);
  // Fits each layer to all that it has seen, and returns the norms that ran again in one pass.
  std::set<ModuleId> finish();

 private:
  struct Progress {
    CurveFit fit;
    Index tokens = 0;
    Index fitted_on = 0;
  };

  Work& work_;
  std::map<ModuleId, Progress> open_;
  std::set<ModuleId> repeated_;
};

}  // namespace dyt::converter
