// Types that every part of the C++ API shares.
#pragma once

#include <cstdint>
#include <memory>
#include <new>
#include <ranges>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "dyt/base.h"

namespace dyt {

// Throws std::invalid_argument, std::bad_alloc or std::runtime_error for a failed call.
inline void check(dyt_status status) {
  if (status == DYT_OK) return;
  if (status == DYT_ERROR_ARGUMENT) throw std::invalid_argument(dyt_last_error());
  if (status == DYT_ERROR_MEMORY) throw std::bad_alloc();
  throw std::runtime_error(dyt_last_error());
}

// Storage for the 16-bit types.
struct bfloat16 {
  std::uint16_t bits;
};
struct float16 {
  std::uint16_t bits;
};

template <class T>
concept Element = std::is_same_v<T, float> || std::is_same_v<T, bfloat16> ||
    std::is_same_v<T, float16> || std::is_same_v<T, double>;

template <Element T>
inline constexpr dyt_dtype dtype_of = std::is_same_v<T, float>      ? DYT_FLOAT32
                                      : std::is_same_v<T, bfloat16> ? DYT_BFLOAT16
                                      : std::is_same_v<T, float16>  ? DYT_FLOAT16
                                                                    : DYT_FLOAT64;

#define DYT_SQUASH_MEMBER(constant, type, name) name = (constant),
enum class Squash : dyt_squash { DYT_SQUASHES(DYT_SQUASH_MEMBER) };
#undef DYT_SQUASH_MEMBER

using Executor = dyt_executor;

// A ready executor. 0 threads means one a core. See dyt_pool_create.
class ThreadPool {
 public:
  explicit ThreadPool(int threads = 0) {
    Executor* pool = nullptr;
    check(dyt_pool_create(threads, &pool));
    pool_.reset(pool);
  }
  [[nodiscard]] const Executor* executor() const { return pool_.get(); }

 private:
  std::unique_ptr<Executor, decltype(&dyt_pool_destroy)> pool_{nullptr, dyt_pool_destroy};
};

// See dyt_shape.
struct Shape {
  std::int64_t rows = 0;
  std::int64_t channels = 0;
  std::int64_t inner = 1;

  // Here an inner of 0 was meant: the input is empty.
  operator dyt_shape() const { return {inner == 0 && rows > 0 ? 0 : rows, channels, inner}; }
};

// A view of rows: a vector, array or span, whose size is checked, or a pointer and a row stride.
// `Memory` is `const void` for rows that are read and `void` for rows that are written.
template <class Memory>
class Rows {
 public:
  template <class T>
  Rows(T* data, std::int64_t row_stride)
      : data_(data), stride_(row_stride), dtype_(dtype_of<std::remove_const_t<T>>) {}

  template <std::ranges::contiguous_range Range>
  Rows(Range& range) : Rows(std::ranges::data(range), 0) {
    size_ = std::ranges::ssize(range);
  }
  template <std::ranges::contiguous_range Range>
  Rows(const Range& range) : Rows(std::ranges::data(range), 0) {
    size_ = std::ranges::ssize(range);
  }

  // The C view; `name` is for the error if the size does not fit the shape.
  [[nodiscard]] auto view(const Shape& shape, const char* name) const {
    using View = std::conditional_t<std::is_const_v<Memory>, dyt_tensor, dyt_output>;
    if (size_ < 0) return View{data_, stride_, dtype_};
    std::int64_t row = 0;
    std::int64_t total = 0;
    if (__builtin_mul_overflow(shape.channels, shape.inner, &row) ||
        __builtin_mul_overflow(shape.rows, row, &total) || total != size_) {
      throw std::invalid_argument(std::string(name) + " has " + std::to_string(size_) +
                                  " elements, but the shape is " + std::to_string(shape.rows) +
                                  " x " + std::to_string(shape.channels) + " x " +
                                  std::to_string(shape.inner));
    }
    return View{data_, row, dtype_};
  }

 private:
  Memory* data_;
  std::int64_t stride_;
  dyt_dtype dtype_;
  std::int64_t size_ = -1;
};

using Input = Rows<const void>;
using Output = Rows<void>;

}  // namespace dyt
