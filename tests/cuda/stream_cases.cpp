// Streams, devices, graphs and refused launches, on the emulator and on a card.
#include <future>

#include "device.hpp"

namespace {

using namespace cases;

using Stream = std::shared_ptr<std::remove_pointer_t<cudaStream_t>>;

Stream new_stream() {
  cudaStream_t stream = nullptr;
  ok(cudaStreamCreate(&stream));
  return {stream, cudaStreamDestroy};
}

int current_device() {
  int device = -1;
  ok(cudaGetDevice(&device));
  return device;
}

// A capture fails if the call allocates, waits, or launches on the default stream.
DYT_CASE(AGraphReplaysTheCallsWithANewAlpha) {
  const Stream stream = new_stream();
  Problem problem{DYT_ERF, DYT_BFLOAT16, {21, 40, 1}};
  OnDevice device{problem, kNone, {0, stream.get()}};
  problem.expect_all_of(device);  // loads the kernels

  const auto replay = [&](void (OnDevice::*queue)()) {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t runnable = nullptr;
    ok(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeGlobal));
    (device.*queue)();
    ok(cudaStreamEndCapture(stream.get(), &graph));
    ok(cudaGraphInstantiate(&runnable, graph, 0));
    problem.alpha.set(0, problem.alpha[0] - 0.125);
    device.alpha.upload();
    ok(cudaGraphLaunch(runnable, stream.get()));
    device.finish();
    ok(cudaGraphExecDestroy(runnable));
    ok(cudaGraphDestroy(graph));
  };
  replay(&OnDevice::queue_forward);
  problem.expect_forward(problem.x);
  replay(&OnDevice::queue_add_forward);
  problem.expect_sum();
  replay(&OnDevice::queue_backward);
  problem.expect_backward();
}

DYT_CASE(ACallRunsOnItsOwnDeviceAndRestoresTheCurrentOne) {
  int devices = 0;
  ok(cudaGetDeviceCount(&devices));
  if (devices < 2) throw Skip{"there is one device"};
  ok(cudaSetDevice(1));
  const Stream stream = new_stream();
  Problem problem{DYT_TANH, DYT_FLOAT32, {5, 8, 1}};
  OnDevice device{problem, kNone, {1, stream.get()}};
  ok(cudaSetDevice(0));
  device.queue_backward();
  require(current_device() == 0, "the current device changed");
  ok(cudaSetDevice(1));
  device.finish();
  ok(cudaSetDevice(0));
  problem.expect_backward();
}

DYT_CASE(AThreadWithNoContextMakesNoneOnAnotherDevice) {
  int devices = 0;
  ok(cudaGetDeviceCount(&devices));
  const int last = devices - 1;
  ok(cudaSetDevice(last));
  Problem problem{DYT_TANH, DYT_FLOAT32, {5, 8, 1}};
  OnDevice device{problem, kNone, {last, nullptr}};
#ifdef DYT_EMULATED
  const int before = emulator::selections[0];
#endif
  std::async(std::launch::async, [&] { device.queue_backward(); }).get();
#ifdef DYT_EMULATED
  require(emulator::selections[0] == before, "device 0 got a context");
#endif
  device.finish();
  ok(cudaSetDevice(0));
  problem.expect_backward();
}

DYT_CASE(ARefusedLaunchIsAnErrorAndTheNextCallWorks) {
  Problem problem{DYT_TANH, DYT_FLOAT32, {5, 8, 1}};
  OnDevice device{problem};
  const dyt_layer layer = device.layer();
  const auto expect_refusal = [&](int number, const char* words) {
    const dyt_status status = dyt_cuda_forward(&layer, problem.shape, device.x.in(8),
                                               device.out.out(8), {number, nullptr});
    const std::string message = dyt_last_error();
    require(status == DYT_ERROR_DEVICE && message.find(words) != std::string::npos, message);
    ok(cudaGetLastError());
  };
  expect_refusal(1000, "could not select device 1000");
#ifdef DYT_EMULATED
  {
    const Emulating refusal({.refuse_launches = true});
    expect_refusal(1, "could not launch a kernel on device 1: no kernel image");
  }
#endif
  require(current_device() == 0, "the current device changed");
  problem.expect_all_of(device);
}

}  // namespace
