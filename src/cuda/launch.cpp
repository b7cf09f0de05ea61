#include "cuda/launch.hpp"

#include <cuda_runtime.h>

#include <string>

#include "common/error.hpp"
#include "cuda/context.hpp"

namespace dyt::cuda {
namespace {

void check(cudaError_t error, const char* action, int device) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // or the caller's next check would report it again
  throw detail::DeviceError(std::string("CUDA could not ") + action + " device " +
                            std::to_string(device) + ": " + cudaGetErrorString(error));
}

// A kernel goes to the current device, and fails on a stream of another. What is restored is the
// thread's context, or its having none: cudaSetDevice would make one on a GPU that nobody uses.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) {
    int current = 0;
    check(cudaGetDevice(&current), "reach", device);
    before_ = current_context();
    if (before_ != nullptr && current == device) return;
    check(cudaSetDevice(device), "select", device);
    restores_ = before_ != nullptr || device != 0;  // a thread with none is on device 0 anyway
  }
  ~DeviceGuard() {
    if (restores_) set_current_context(before_);
  }
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  void* before_ = nullptr;
  bool restores_ = false;
};

// CUDA copies the argument before it returns, into the graph if the stream is being captured.
template <class Argument>
void queue(Kernel<Argument> kernel, Argument argument, const Grid& grid, dyt_cuda_stream stream) {
  const DeviceGuard guard(stream.device);
  void* arguments[] = {&argument};
  check(
      cudaLaunchKernel<void(Argument)>(kernel, dim3(grid.blocks[0], grid.blocks[1], grid.blocks[2]),
                                       dim3(grid.threads[0], grid.threads[1]), arguments, 0,
                                       static_cast<cudaStream_t>(stream.handle)),
      "launch a kernel on", stream.device);
}

}  // namespace

void launch(Operation operation, const Work& work, dyt_cuda_stream stream) {
  queue(kernel_for(operation, work), work, grid_of(work.tiling), stream);
}

void launch(const Totals& totals, const Grid& grid, dyt_cuda_stream stream) {
  queue(totals_kernel(), totals, grid, stream);
}

}  // namespace dyt::cuda

const char* dyt_cuda_architectures() { return DYT_CUDA_ARCHITECTURES; }
