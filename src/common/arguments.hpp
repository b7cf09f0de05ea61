// Checks on what callers hand to the C ABI. Each one calls `reject` on a fault.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "common/error.hpp"
#include "dyt/base.h"

namespace dyt::detail {

// The bytes that an argument covers.
struct Extent {
  const char* name = "";
  std::uintptr_t start = 0;
  std::uint64_t rows = 0;  // 0 if it covers nothing
  std::uint64_t row_bytes = 0;
  std::uint64_t stride_bytes = 0;
};

// A struct from a newer header is longer, and the fields that this release does not know are
// ignored. One from an older header is shorter, and the fields that it lacks are 0.
template <class Struct>
Struct sized(const char* name, const Struct* given, std::size_t first_size = sizeof(Struct)) {
  if (given == nullptr) reject("%s is NULL", name);
  if (given->struct_size < first_size) {
    reject("%s->struct_size must be its sizeof, at least %zu, got %zu", name, first_size,
           given->struct_size);
  }
  if (given->struct_size >= sizeof(Struct)) return *given;
  Struct whole{};
  std::memcpy(&whole, given, given->struct_size);
  return whole;
}

void check_shape(const dyt_shape& shape);
void check_squash(dyt_squash squash);
void check_executor(const dyt_executor* executor);

// These take a shape that has been checked.
Extent check_tensor(const char* name, const dyt_tensor& tensor, const dyt_shape& shape);
Extent check_output(const char* name, const dyt_output& output, const dyt_shape& shape);
Extent check_vector(const char* name, const void* data, dyt_dtype dtype, std::int64_t size);

bool same_place(const Extent& a, const Extent& b);
void check_apart(const Extent& written, const Extent& other);

}  // namespace dyt::detail
