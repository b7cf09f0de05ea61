// Compares two rows of logits.
#pragma once

#include <cstdint>
#include <span>

namespace dyt::measures {

struct Softmax {
  std::int64_t choice = 0;    // the first of the largest logits
  double log_normaliser = 0;  // the logarithm of the sum of exponentials
};

struct Distributions {
  Softmax converted;
  Softmax original;
  double divergence = 0;  // KL(original || converted), in nats
};

// The rows have the same size, of at least 1. A logit of minus infinity rules its class out. A NaN
// or plus infinity, or a row with no class left, makes its normaliser NaN, and the divergence too.
Distributions compare_logits(std::span<const float> converted, std::span<const float> original);

}  // namespace dyt::measures
