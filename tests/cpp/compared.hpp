// Builds comparisons for the tests of the measures and of the verdict.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <memory>
#include <random>
#include <vector>

#include "measures/comparison.hpp"

namespace dyt::measures::compared {

using Row = std::vector<float>;
using Numbers = std::vector<std::int64_t>;

inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

// The standard library's distributions differ between its implementations.
inline double normal(std::mt19937& random) {
  const auto uniform = [&] { return (static_cast<double>(random()) + 0.5) * 0x1p-32; };
  const double radius = std::sqrt(-2 * std::log(uniform()));
  return radius * std::cos(6.283185307179586 * uniform());
}

template <class T>
std::vector<T> random_below(std::mt19937& random, std::size_t size, unsigned limit) {
  std::vector<T> values(size);
  for (T& value : values) value = static_cast<T>(random() % limit);
  return values;
}

// One example, with a token for each of `scored`.
inline void add(Comparison& comparison, const Row& converted, const Row& original,
                const std::vector<bool>& scored = {true}, const Numbers& targets = {}) {
  const auto flags = std::make_unique<bool[]>(scored.size());
  std::ranges::copy(scored, flags.get());
  const std::int64_t tokens = std::ssize(scored);
  comparison.add({converted,
                  original,
                  {flags.get(), scored.size()},
                  1,
                  tokens,
                  std::ssize(original) / tokens,
                  targets});
}

// One example, in which each model gives the chosen class of each token a logit of `margin`.
inline void add_choices(Comparison& comparison, const Numbers& converted, const Numbers& original,
                        std::int64_t classes = 2, float margin = 0.1F) {
  const auto logits = [&](const Numbers& choices) {
    Row row(choices.size() * classes);
    for (std::size_t i = 0; i < choices.size(); ++i) row[i * classes + choices[i]] = margin;
    return row;
  };
  add(comparison, logits(converted), logits(original), std::vector<bool>(original.size(), true));
}

// Examples of a language model. The original is sure of class 0, and so diverges by that class's
// loss in the converted model.
inline void add_divergences(Comparison& comparison, double nats, int examples = 1) {
  const auto gap = static_cast<float>(std::log(std::expm1(nats)));
  for (int i = 0; i < examples; ++i) add(comparison, {0, gap}, {0, -kInfinity});
}

}  // namespace dyt::measures::compared
