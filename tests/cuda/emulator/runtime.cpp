// Devices, memory, streams and graphs.
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <utility>
#include <vector>

#include "cuda/context.hpp"
#include "cuda_runtime.h"

struct EmulatedStream {
  int device;
};
struct EmulatedGraph {
  std::vector<emulator::Launch> launches;
};

namespace {

constexpr int kDevices = 2;
// From this size on, memory is address space that costs nothing until it is written.
constexpr std::size_t kHuge = std::size_t{1} << 30;

thread_local int current_device = 0;
thread_local bool has_context = false;
int contexts[kDevices];  // only their addresses matter
thread_local cudaError_t last_error = cudaSuccess;
cudaStream_t captured = nullptr;
EmulatedGraph capture;
std::map<void*, std::size_t> huge;

cudaError_t fail(cudaError_t error) { return last_error = error; }

template <class Body>
cudaError_t outside_capture(const Body& body) {
  if (captured != nullptr) return fail(cudaErrorStreamCaptureUnsupported);
  body();
  return cudaSuccess;
}

}  // namespace

cudaError_t emulator::submit(const Launch& launch, cudaStream_t stream) {
  const auto fits = [](unsigned count, unsigned limit) { return count >= 1 && count <= limit; };
  const auto& [grid, block, kernel] = launch;
  if (!fits(grid.x, 0x7fffffff) || !fits(grid.y, 65535) || !fits(grid.z, 65535) ||
      !fits(block.x * block.y * block.z, 1024)) {
    return fail(cudaErrorInvalidConfiguration);
  }
  if (settings.refuse_launches) return fail(cudaErrorNoKernelImageForDevice);
  if (stream != nullptr && stream->device != current_device) {
    return fail(cudaErrorInvalidResourceHandle);
  }
  launches = {launches.count + 1, current_device, stream};
  if (captured == nullptr || stream != captured) return outside_capture([&] { run(launch); });
  capture.launches.push_back(launch);
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t error) {
  constexpr const char* kMessages[] = {"no error",
                                       "out of memory",
                                       "invalid grid",
                                       "invalid device ordinal",
                                       "invalid stream",
                                       "no kernel image",
                                       "not permitted in a capture"};
  return kMessages[error];
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = kDevices;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= kDevices) return fail(cudaErrorInvalidDevice);
  current_device = device;
  has_context = true;
  ++emulator::selections[device];
  return cudaSuccess;
}

void* dyt::cuda::current_context() { return has_context ? contexts + current_device : nullptr; }

void dyt::cuda::set_current_context(void* context) {
  has_context = context != nullptr;
  current_device = has_context ? static_cast<int>(static_cast<int*>(context) - contexts) : 0;
}

cudaError_t cudaDeviceSynchronize() {
  return outside_capture([] {});
}

cudaError_t cudaMalloc(void** memory, std::size_t size) {
  if (captured != nullptr) return fail(cudaErrorStreamCaptureUnsupported);
  if (size < kHuge) {
    const int error = posix_memalign(memory, 256, size);
    return error == 0 ? cudaSuccess : fail(cudaErrorMemoryAllocation);
  }
  *memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE,
                 -1, 0);
  if (*memory == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  huge[*memory] = size;
  return cudaSuccess;
}

cudaError_t cudaFree(void* memory) {
  return outside_capture([&] {
    if (const auto mapping = huge.extract(memory)) {
      munmap(memory, mapping.mapped());
    } else {
      std::free(memory);
    }
  });
}

cudaError_t cudaMemset(void* to, int byte, std::size_t size) {
  return outside_capture([&] {
    if (size >= kHuge && byte == 0) {
      madvise(to, size, MADV_DONTNEED);
    } else {
      std::memset(to, byte, size);
    }
  });
}

cudaError_t cudaMemcpy(void* to, const void* from, std::size_t size, cudaMemcpyKind /*kind*/) {
  return outside_capture([&] { std::memcpy(to, from, size); });
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  *stream = new EmulatedStream{current_device};
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  return outside_capture([&] { captured = stream; });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  if (std::exchange(captured, nullptr) != stream) return fail(cudaErrorInvalidResourceHandle);
  *graph = new EmulatedGraph(std::exchange(capture, {}));
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* runnable, cudaGraph_t graph, unsigned /*flags*/) {
  *runnable = new EmulatedGraph(*graph);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t /*stream*/) {
  for (const emulator::Launch& launch : runnable->launches) emulator::run(launch);
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t runnable) { return cudaGraphDestroy(runnable); }
