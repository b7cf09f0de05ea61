// What the operators need of ONNX Runtime's C API, with exceptions in the place of statuses.
#pragma once

#include <onnxruntime_c_api.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "dyt/base.h"

namespace dyt::onnx {

using Sizes = std::vector<std::int64_t>;

inline void check(const OrtApi& api, OrtStatus* status) {
  if (status == nullptr) return;
  const std::unique_ptr<OrtStatus, decltype(api.ReleaseStatus)> owned(status, api.ReleaseStatus);
  throw std::runtime_error(api.GetErrorMessage(status));
}

// The way back: nothing may throw into the runtime.
template <class Body>
OrtStatus* guarded(const OrtApi& api, const Body& body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const std::invalid_argument& error) {
    return api.CreateStatus(ORT_INVALID_ARGUMENT, error.what());
  } catch (const std::exception& error) {
    return api.CreateStatus(ORT_FAIL, error.what());
  }
}

inline void read_sizes(const OrtApi& api, const OrtTensorTypeAndShapeInfo* info, Sizes& sizes) {
  std::size_t rank = 0;
  check(api, api.GetDimensionsCount(info, &rank));
  sizes.resize(rank);
  check(api, api.GetDimensions(info, sizes.data(), rank));
}

// A view of an input. The runtime has checked that it is float32.
struct Tensor {
  const float* data = nullptr;  // stays so if the tensor is empty
  Sizes sizes;

  void look_at(const OrtApi& api, const OrtValue* value) {
    OrtTensorTypeAndShapeInfo* info = nullptr;
    check(api, api.GetTensorTypeAndShape(value, &info));
    const auto release = api.ReleaseTensorTypeAndShapeInfo;
    const std::unique_ptr<OrtTensorTypeAndShapeInfo, decltype(release)> owned(info, release);
    read_sizes(api, info, sizes);
    data = nullptr;
    if (std::ranges::count(sizes, 0) > 0) return;
    void* memory = nullptr;
    check(api, api.GetTensorMutableData(const_cast<OrtValue*>(value), &memory));
    data = static_cast<const float*>(memory);
  }

  [[nodiscard]] bool given() const { return data != nullptr; }
};

// One run of one node.
class Context {
 public:
  Context(const OrtApi& api, OrtKernelContext* context) : api_(api), context_(context) {}

  [[nodiscard]] const OrtValue* input(std::size_t index) const {
    const OrtValue* value = nullptr;
    check(api_, api_.KernelContext_GetInput(context_, index, &value));
    return value;
  }

  [[nodiscard]] float* output(std::size_t index, const Sizes& sizes) const {
    OrtValue* value = nullptr;
    check(api_, api_.KernelContext_GetOutput(context_, index, sizes.data(), sizes.size(), &value));
    void* memory = nullptr;
    check(api_, api_.GetTensorMutableData(value, &memory));
    return static_cast<float*>(memory);
  }

  // The session's own threads.
  [[nodiscard]] dyt_executor executor() { return {parallel_for, this}; }

 private:
  static std::int32_t parallel_for(void* self, std::int64_t count, dyt_task task, void* closure) {
    struct Job {
      dyt_task task;
      void* closure;
    } job{task, closure};
    const auto run = [](void* data, std::size_t index) {
      const auto* job = static_cast<const Job*>(data);
      const auto begin = static_cast<std::int64_t>(index);
      job->task(begin, begin + 1, job->closure);
    };
    const auto& [api, context] = *static_cast<Context*>(self);
    OrtStatus* status = api.KernelContext_ParallelFor(context, run, count, 0, &job);
    if (status == nullptr) return 0;
    api.ReleaseStatus(status);
    return 1;
  }

  const OrtApi& api_;
  OrtKernelContext* context_;
};

}  // namespace dyt::onnx
