// Device memory, and a Problem in it. The CUDA here is the card's or the emulator's.
#pragma once

#include <cuda_runtime.h>

#include <memory>
#include <span>

#include "cases.hpp"
#include "problem.hpp"

namespace cases {

using oracle::Array;
using oracle::Problem;

inline void ok(cudaError_t error) { require(error == cudaSuccess, cudaGetErrorString(error)); }

class Memory {
 public:
  explicit Memory(std::size_t size) {
    void* start = nullptr;
    const cudaError_t error = cudaMalloc(&start, size);
    if (error == cudaErrorMemoryAllocation) {
      cudaGetLastError();
      throw Skip{"the device has too little memory"};
    }
    ok(error);
    start_.reset(start);
  }

  template <class T = std::byte>
  [[nodiscard]] T* at(std::int64_t index = 0) const {
    return static_cast<T*>(start_.get()) + index;
  }

 private:
  std::unique_ptr<void, decltype(&cudaFree)> start_{nullptr, cudaFree};
};

// A copy of an Array, with the element before it. It ends with its allocation, so that a sanitizer
// sees a step past the end. If `misaligned`, it starts one element past a multiple of 16 bytes.
class Mirror {
 public:
  explicit Mirror(Array& host, bool misaligned = false)
      : host_(host),
        element_(oracle::bytes(host.dtype)),
        lead_(misaligned ? element_ : 16),
        memory_(lead_ + host.size * element_) {
    upload();
  }

  void upload() { ok(cudaMemcpy(first(), host_.data(-1), size(), cudaMemcpyHostToDevice)); }
  void download() { ok(cudaMemcpy(host_.data(-1), first(), size(), cudaMemcpyDeviceToHost)); }

  [[nodiscard]] void* data() const { return memory_.at(lead_); }
  [[nodiscard]] std::span<float> floats() const {
    return {static_cast<float*>(data()), static_cast<std::size_t>(host_.size)};
  }
  [[nodiscard]] dyt_tensor in(std::int64_t stride) const { return {data(), stride, host_.dtype}; }
  [[nodiscard]] dyt_output out(std::int64_t stride) const { return {data(), stride, host_.dtype}; }

 private:
  [[nodiscard]] void* first() const { return memory_.at(lead_ - element_); }
  [[nodiscard]] std::size_t size() const { return (host_.size + 1) * element_; }

  Array& host_;
  std::int64_t element_;
  std::int64_t lead_;
  Memory memory_;
};

// Which tensors start one element into their buffer.
enum Misaligned { kNone = 0, kX = 1, kOther = 2, kOut = 4, kSum = 8, kParameters = 16, kAll = 31 };

struct OnDevice {
  Problem& problem;
  int misaligned = kNone;
  dyt_cuda_stream stream{};

  Mirror x{problem.x, (misaligned & kX) != 0};
  Mirror other{problem.other, (misaligned & kOther) != 0};
  Mirror out{problem.out, (misaligned & kOut) != 0};
  Mirror sum{problem.sum, (misaligned & kSum) != 0};
  Mirror alpha{problem.alpha};
  Mirror shift{problem.shift};
  Mirror weight{problem.weight, (misaligned & kParameters) != 0};
  Mirror bias{problem.bias, (misaligned & kParameters) != 0};
  Mirror dalpha{problem.dalpha};
  Mirror dshift{problem.dshift};
  Mirror dweight{problem.dweight, (misaligned & kParameters) != 0};
  Mirror dbias{problem.dbias, (misaligned & kParameters) != 0};
  std::size_t workspace_size = dyt_cuda_form_workspace_size(&problem.form, problem.shape);
  Memory workspace{workspace_size};
  std::int64_t stride = problem.stride;

  dyt_layer layer() {
    dyt_layer view = problem.layer();
    view.alpha.data = alpha.data();
    view.weight.data = where(view.weight.data, weight);
    view.bias.data = where(view.bias.data, bias);
    view.shift.data = where(view.shift.data, shift);
    return view;
  }

  void queue_forward() {
    const dyt_layer view = layer();
    dyt::check(dyt_cuda_form_forward(&problem.form, &view, problem.shape, x.in(stride),
                                     out.out(stride), stream));
  }
  void queue_add_forward() {
    const dyt_layer view = layer();
    dyt::check(dyt_cuda_form_add_forward(&problem.form, &view, problem.shape, x.in(stride),
                                         other.in(stride), out.out(stride), sum.out(stride),
                                         stream));
  }
  void queue_backward() {
    const dyt_layer view = layer();
    const dyt_gradients to{dalpha.data(), where(view.weight.data, dweight),
                           where(view.bias.data, dbias), where(view.shift.data, dshift)};
    dyt::check(dyt_cuda_form_backward(&problem.form, &view, problem.shape, x.in(stride),
                                      other.in(stride), out.out(stride), &to, workspace.at(),
                                      workspace_size, stream));
  }

  // Waits, and copies back all that a kernel could have changed.
  void finish() {
    ok(cudaDeviceSynchronize());
    for (Mirror* mirror : {&x, &other, &out, &sum, &dalpha, &dshift, &dweight, &dbias}) {
      mirror->download();
    }
  }

  void forward() { queue_forward(), finish(); }
  void add_forward() { queue_add_forward(), finish(); }
  // By default the workspace starts full of NaN.
  void backward(int workspace_byte = 0xff) {
    ok(cudaMemset(workspace.at(), workspace_byte, workspace_size));
    queue_backward(), finish();
  }

 private:
  static void* where(const void* present, const Mirror& mirror) {
    return present != nullptr ? mirror.data() : nullptr;
  }
};

inline void expect_all(Problem problem, int misaligned = kNone) {
  OnDevice device{problem, misaligned};
  problem.expect_all_of(device);
}

// Sets the emulator for one scope. A card runs every launch in full.
struct Emulating {
#ifdef DYT_EMULATED
  explicit Emulating(const emulator::Settings& settings) { emulator::settings = settings; }
  ~Emulating() { emulator::settings = {}; }
#else
  struct Settings {
    unsigned max_blocks = 0;
    bool last_row_of_blocks = false;
  };
  explicit Emulating(const Settings& /*ignored*/) {}
#endif
};

}  // namespace cases
