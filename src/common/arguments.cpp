#include "common/arguments.hpp"

#include <cinttypes>

#include "common/element.hpp"
#include "common/error.hpp"

namespace dyt::detail {
namespace {

constexpr std::int64_t kMaxBytes = std::int64_t{1} << 60;

bool fits(std::int64_t a, std::int64_t b) {
  std::int64_t product = 0;
  return !__builtin_mul_overflow(a, b, &product) && product <= kMaxBytes;
}

std::uintptr_t end_of(const Extent& extent) {
  return extent.start + (extent.rows - 1) * extent.stride_bytes + extent.row_bytes;
}

bool overlap(const Extent& a, const Extent& b) {
  if (a.rows == 0 || b.rows == 0 || end_of(a) <= b.start || end_of(b) <= a.start) return false;
  if (a.stride_bytes != b.stride_bytes || a.stride_bytes == 0) return true;
  // Column slices of one matrix interleave without touching.
  const Extent& low = a.start < b.start ? a : b;
  const Extent& high = a.start < b.start ? b : a;
  const std::uint64_t offset = (high.start - low.start) % a.stride_bytes;
  return offset < low.row_bytes || offset + high.row_bytes > a.stride_bytes;
}

}  // namespace

void check_shape(const dyt_shape& shape) {
  const bool negative = shape.rows < 0 || shape.channels < 0 || shape.inner < 0;
  if (negative || !fits(shape.channels, shape.inner) ||
      !fits(shape.rows, shape.channels * shape.inner)) {
    reject("the shape %" PRId64 " x %" PRId64 " x %" PRId64 " %s", shape.rows, shape.channels,
           shape.inner, negative ? "has a negative size" : "has more than 2^60 elements");
  }
  // C leaves a member that an initialiser omits at 0.
  if (shape.inner == 0 && shape.rows > 0 && shape.channels > 0) {
    reject("the shape's inner is 0; it is 1 with channels last. For an empty input set rows to 0");
  }
}

void check_squash(dyt_squash squash) {
  if (dyt_squash_name(squash) == nullptr) {
    reject("squash must be from 0 to %d, but is %d", DYT_SQUASH_COUNT - 1, squash);
  }
}

void check_executor(const dyt_executor* executor) {
  if (executor != nullptr && executor->parallel_for == nullptr) {
    reject("the executor's parallel_for is NULL; pass a NULL executor to use this thread alone");
  }
}

Extent check_tensor(const char* name, const dyt_tensor& tensor, const dyt_shape& shape) {
  if (tensor.dtype < DYT_FLOAT32 || tensor.dtype > DYT_FLOAT64) {
    reject("%s has the unknown dtype %d", name, tensor.dtype);
  }
  if (tensor.row_stride < 0) {
    reject("%s has the negative row stride %" PRId64, name, tensor.row_stride);
  }
  const std::int64_t width = shape.channels * shape.inner;
  if (shape.rows == 0 || width == 0) return {name};

  const std::int64_t size = element_size(tensor.dtype);
  const std::int64_t stride = shape.rows > 1 ? tensor.row_stride : 0;
  const auto start = reinterpret_cast<std::uintptr_t>(tensor.data);
  if (start == 0) reject("%s is NULL", name);
  if ((start & (size - 1)) != 0) reject("%s is not aligned to its %" PRId64 " bytes", name, size);
  if (!fits(shape.rows - 1, stride) || !fits((shape.rows - 1) * stride + width, size)) {
    reject("%s spans more than 2^60 bytes", name);
  }
  return {name, start, static_cast<std::uint64_t>(shape.rows),
          static_cast<std::uint64_t>(width * size), static_cast<std::uint64_t>(stride * size)};
}

Extent check_output(const char* name, const dyt_output& output, const dyt_shape& shape) {
  const Extent extent = check_tensor(name, {output.data, output.row_stride, output.dtype}, shape);
  if (extent.rows > 1 && extent.stride_bytes < extent.row_bytes) {
    reject("the rows of %s overlap: its row stride is %" PRId64 ", but a row has %" PRId64
           " elements",
           name, output.row_stride, shape.channels * shape.inner);
  }
  return extent;
}

Extent check_vector(const char* name, const void* data, dyt_dtype dtype, std::int64_t size) {
  return check_tensor(name, {data, 0, dtype}, {1, size, 1});
}

bool same_place(const Extent& a, const Extent& b) {
  return a.start == b.start && a.row_bytes == b.row_bytes && a.stride_bytes == b.stride_bytes;
}

void check_apart(const Extent& written, const Extent& other) {
  if (overlap(written, other)) reject("%s overlaps %s in memory", written.name, other.name);
}

}  // namespace dyt::detail
