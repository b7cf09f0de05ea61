// The layer from int8 to int8. The rules are those of int8.h; a broken one throws
// std::invalid_argument before anything is written.
#pragma once

#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>

#include "dyt/int8.h"
#include "dyt/layer.hpp"

namespace dyt {

using Quantization = dyt_quantization;
using Int8Table = dyt_int8_table;

// The layer must have no weight and no bias.
template <Element T>
Int8Table make_int8_table(const Layer<T>& layer, Quantization x, Quantization y) {
  const auto channels = std::ssize(layer.weight.empty() ? layer.bias : layer.weight);
  const dyt_layer view = detail::view(layer, {.channels = channels});
  Int8Table table{};
  check(dyt_int8_make_table(&view, x, y, &table));
  return table;
}

// y may be x itself.
inline void int8_forward(const Int8Table& table, std::span<const std::int8_t> x,
                         std::span<std::int8_t> y, const Executor* executor = nullptr) {
  if (y.size() != x.size()) {
    throw std::invalid_argument("y has " + std::to_string(y.size()) + " elements, but x has " +
                                std::to_string(x.size()));
  }
  check(dyt_int8_forward(&table, std::ssize(x), x.data(), y.data(), executor));
}

}  // namespace dyt
