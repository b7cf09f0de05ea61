// Measures the original's streams on a few batches, before a basis is chosen for them.
#pragma once

#include <vector>

#include "convert/work.hpp"

namespace dyt::converter {

struct Survey {
  Vector sigmas;  // the median at each stage
  // Of a pre-norm stream, the second moments over all stages, in their lower triangles: of x over
  // its stage's median sigma, and of x over its own.
  Matrix moments;
  Matrix normalised_moments;
  // Of a post-norm stream, a row for each stage: how large each normalised channel gets.
  Matrix peaks;
};

std::vector<Survey> survey(Work& work, const std::vector<graph::Stream>& streams);

}  // namespace dyt::converter
