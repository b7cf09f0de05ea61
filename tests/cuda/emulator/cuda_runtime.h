// As much of CUDA as dyt and its tests use, on the host. Each CUDA thread is a real thread, so the
// sanitizers see the kernels as they see any C++. Blocks run one after another, and a launch
// returns when it has ended. There are two devices, which share the host's memory.
#pragma once

#include <math.h>

#include <bit>
#include <cstddef>
#include <cstdint>
#include <functional>

#define DYT_EMULATED

// NOLINTBEGIN(bugprone-reserved-identifier): the names are CUDA's
#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static

struct dim3 {
  constexpr dim3(unsigned across = 1, unsigned down = 1, unsigned deep = 1)
      : x(across), y(down), z(deep) {}
  unsigned x, y, z;
};
struct alignas(16) uint4 {
  std::uint32_t x, y, z, w;
};

inline constinit thread_local dim3 threadIdx, blockIdx, blockDim, gridDim;

void __syncthreads(int line = __builtin_LINE());

inline float __uint_as_float(std::uint32_t bits) { return std::bit_cast<float>(bits); }
inline std::uint32_t __float_as_uint(float value) { return std::bit_cast<std::uint32_t>(value); }
inline void __stwb(uint4* to, uint4 value) { *to = value; }

// As rough as the hardware may be: a last place off either way, and no subnormal result.
inline float __fdividef(float a, float b) {
  const float exact = a / b;
  if (fpclassify(exact) == FP_SUBNORMAL) return 0;
  if (!isnormal(exact)) return exact;
  return __uint_as_float(__float_as_uint(exact) + __float_as_uint(b) % 3 - 1);
}
// NOLINTEND(bugprone-reserved-identifier)

enum cudaError_t {
  cudaSuccess,
  cudaErrorMemoryAllocation,
  cudaErrorInvalidConfiguration,
  cudaErrorInvalidDevice,
  cudaErrorInvalidResourceHandle,
  cudaErrorNoKernelImageForDevice,
  cudaErrorStreamCaptureUnsupported,
};
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
enum cudaStreamCaptureMode { cudaStreamCaptureModeGlobal };
using cudaStream_t = struct EmulatedStream*;
using cudaGraph_t = struct EmulatedGraph*;
using cudaGraphExec_t = cudaGraph_t;

const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaGetLastError();
cudaError_t cudaGetDeviceCount(int* count);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDeviceSynchronize();

// While a stream is captured, these fail, and so does a launch on any other stream.
cudaError_t cudaMalloc(void** memory, std::size_t size);
cudaError_t cudaFree(void* memory);
cudaError_t cudaMemset(void* to, int byte, std::size_t size);
cudaError_t cudaMemcpy(void* to, const void* from, std::size_t size, cudaMemcpyKind kind);

cudaError_t cudaStreamCreate(cudaStream_t* stream);
cudaError_t cudaStreamDestroy(cudaStream_t stream);
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode);
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph);
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* runnable, cudaGraph_t graph, unsigned flags);
cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream);
cudaError_t cudaGraphDestroy(cudaGraph_t graph);
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t runnable);

namespace emulator {

// Ways to make the emulated card smaller, or wrong.
struct Settings {
  unsigned max_blocks = ~0U;        // along each axis, so that the kernels' stride loops turn
  bool last_row_of_blocks = false;  // runs no other, so that a huge tensor takes no time
  bool drop_a_block = false;
  bool skip_barriers = false;
  bool one_thread_skips_barriers = false;
  bool refuse_launches = false;
};
inline Settings settings;

struct Launches {
  int count = 0;
  int last_device = -1;
  cudaStream_t last_stream = nullptr;
};
inline Launches launches;

// Calls of cudaSetDevice for each device. On a card the first one makes its context.
inline int selections[2];

struct Launch {
  dim3 grid;
  dim3 block;
  std::function<void()> kernel;
};
void run(const Launch& launch);
cudaError_t submit(const Launch& launch, cudaStream_t stream);

template <class Argument>
std::function<void()> with_argument(void (*kernel)(Argument), const void* argument) {
  return [kernel, copy = *static_cast<const Argument*>(argument)] { kernel(copy); };
}

}  // namespace emulator

template <class Function>
cudaError_t cudaLaunchKernel(Function* kernel, dim3 grid, dim3 block, void** arguments,
                             std::size_t /*shared_bytes*/, cudaStream_t stream) {
  return emulator::submit({grid, block, emulator::with_argument(kernel, arguments[0])}, stream);
}
