// The residual blocks in a graph's outline.
#pragma once

#include <map>

#include "graph/outline.hpp"

namespace dyt::graph {

// total = skip + branch(skip)
struct Residual {
  StepId total = 0;
  StepId skip = 0;
  Steps branch;
};

struct Residuals {
  std::map<StepId, Residual> by_total;
  Steps skips;
  std::map<StepId, StepId> enclosing;  // for each step in a branch: the innermost block's total
};

Residuals find_residuals(const Outline& outline);

}  // namespace dyt::graph
