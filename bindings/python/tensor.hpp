// PyTorch's tensors and threads, reached at run time so that one build serves every version.
#pragma once

#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>

#include <cstdint>
#include <optional>
#include <span>

#include "dyt/cuda.h"

namespace dyt::python {

namespace nb = nanobind;

// Called once, on import.
void connect_to_torch();

// A function of libtorch's C interface, or null if this torch lacks it.
void* torch_symbol(const char* name);

const dyt_executor* torch_executor();

// The stream on which PyTorch would queue this thread's next operation for that GPU.
dyt_cuda_stream torch_stream(std::int32_t device);

// torch.NAME, kept for the life of the process.
nb::handle torch_attribute(const char* name);

// A tensor's memory. It is valid while the tensor lives and keeps its shape.
struct View {
  void* data = nullptr;
  dyt_dtype dtype = DYT_FLOAT32;
  std::span<const std::int64_t> sizes;
  std::span<const std::int64_t> strides;
  std::optional<std::int32_t> gpu;  // the CUDA device; none on the CPU

  [[nodiscard]] std::int64_t numel() const;
  [[nodiscard]] std::size_t element_size() const {
    return dtype == DYT_FLOAT64 ? 8 : dtype == DYT_FLOAT32 ? 4 : 2;
  }
  // Whether the axes from `first` on are contiguous.
  [[nodiscard]] bool dense(std::size_t first = 0) const;
};

// Nothing unless `tensor` is a plain, strided, floating-point tensor or parameter, on the CPU or
// on a CUDA device.
std::optional<View> try_view(nb::handle tensor);

// Nothing also if its memory does not hold its values: a negative view, or released storage.
std::optional<View> try_read(nb::handle tensor);

// As try_view, but it throws a TypeError that names the argument.
View view_on_any_device(nb::handle tensor, const char* name);

// The same, for memory that the CPU will read.
View view(nb::handle tensor, const char* name);

// As torch.empty_like. `tensor` has no gaps, and `view` is its memory.
nb::object empty_like(nb::handle tensor, const View& view);

// A contiguous tensor as rows of its last axis, or a ValueError.
struct Matrix {
  dyt_tensor tensor;
  dyt_shape shape;
};
Matrix matrix(nb::handle tensor, const char* name);

dyt_squash squash_named(nb::handle name);

}  // namespace dyt::python
