// Single elements of any dtype, for code outside the hot loops.
#pragma once

#include <cstdint>
#include <type_traits>

#include "dyt/base.hpp"

namespace dyt::detail {

constexpr std::int64_t element_size(dyt_dtype dtype) {
  return dtype == DYT_FLOAT64 ? 8 : dtype == DYT_FLOAT32 ? 4 : 2;
}

template <class Memory>
Memory* advance(Memory* data, dyt_dtype dtype, std::int64_t elements) {
  using Byte = std::conditional_t<std::is_const_v<Memory>, const char, char>;
  return static_cast<Byte*>(data) + elements * element_size(dtype);
}

double read_element(const void* data, dyt_dtype dtype, std::int64_t index = 0);

}  // namespace dyt::detail
