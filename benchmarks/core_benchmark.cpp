// The C++ kernels, into given memory, beside memcpy and a tuned RMSNorm.
// Names are BACKEND/DTYPE/ROWSxWIDTH/THREADS/WHAT. `make bench` runs them interleaved.
#include <benchmark/benchmark.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "dyt/dyt.hpp"
#include "rms_norm.hpp"

namespace {

using std::int64_t;

// Aligned as PyTorch aligns, and full of standard normal values.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t size) : storage_(size + 64) {
    void* start = storage_.data();
    std::size_t space = storage_.size() * sizeof(T);
    values = {static_cast<T*>(std::align(64, 1, start, space)), static_cast<std::size_t>(size)};
    std::mt19937 random(1);
    std::normal_distribution<float> normal;
    constexpr int64_t kPeriod = 65537;
    for (int64_t i = 0; i < size; ++i) {
      values[i] = i < kPeriod ? from_float(normal(random)) : values[i - kPeriod];
    }
  }
  std::span<T> values;

 private:
  static T from_float(float value) {
    if constexpr (std::is_same_v<T, float>) {
      return value;
    } else {
      return {static_cast<std::uint16_t>(std::bit_cast<std::uint32_t>(value) >> 16)};
    }
  }
  std::vector<T> storage_;
};

dyt::RmsNorm* active_rms_norm() {
#ifdef __x86_64__
  if (dyt::backend().ends_with("avx512")) return dyt::avx512::rms_norm;
  if (dyt::backend().ends_with("avx2")) return dyt::avx2::rms_norm;
#endif
  return dyt::baseline::rms_norm;
}

template <class T>
struct Case {
  dyt::Shape shape;
  int64_t size = shape.rows * shape.channels;
  Buffer<T> x{size}, other{size}, y{size}, sum{size};
  Buffer<float> weight{shape.channels}, bias{shape.channels};
  Buffer<float> dweight{shape.channels}, dbias{shape.channels};
  dyt::Layer<float> layer{0.5F, weight.values, bias.values};
  dyt::Gradients<float> gradients{0, dweight.values, dbias.values};
  dyt::Workspace workspace{shape.channels};

  // Gives each thread one run of rows.
  template <class Body>
  void share(const dyt::Executor* executor, Body body) {
    if (executor == nullptr) return body(0, shape.rows);
    auto half = [&](int64_t part) { body(part * (shape.rows / 2), (shape.rows + part) / 2); };
    const dyt_task task = [](int64_t begin, int64_t end, void* closure) {
      for (int64_t i = begin; i < end; ++i) (*static_cast<decltype(half)*>(closure))(i);
    };
    executor->parallel_for(executor->context, 2, task, &half);
  }

  void copy(const dyt::Executor* executor) {
    share(executor, [&](int64_t row, int64_t rows) {
      const int64_t at = row * shape.channels;
      std::memcpy(&y.values[at], &x.values[at], rows * shape.channels * sizeof(T));
    });
  }
  void rms_norm(const dyt::Executor* executor) {
    share(executor, [&](int64_t row, int64_t rows) {
      const int64_t at = row * shape.channels;
      active_rms_norm()(dyt::dtype_of<T>, rows, shape.channels, &x.values[at], weight.values.data(),
                        &y.values[at], size * sizeof(T) >= (16 << 20));
    });
  }
  void forward(const dyt::Executor* executor) {
    dyt::forward(layer, shape, x.values, y.values, executor);
  }
  void add_forward(const dyt::Executor* executor) {
    dyt::add_forward(layer, shape, x.values, other.values, y.values, sum.values, executor);
  }
  void backward(const dyt::Executor* executor) {
    dyt::backward(layer, shape, x.values, other.values, y.values, gradients, workspace, executor);
  }
};

// A peer that computed something else would make the comparison worthless.
bool rms_norm_is_right() {
  Case<float> data{{3, 128}};
  data.rms_norm(nullptr);
  for (int64_t i = 0; i < data.size; ++i) {
    double squares = 0;
    for (const float value : data.x.values.subspan(i / 128 * 128, 128)) squares += value * value;
    const double right = data.x.values[i] / std::sqrt(squares / 128) * data.weight.values[i % 128];
    if (!(std::abs(data.y.values[i] - right) < 1e-4)) return false;
  }
  return true;
}

// NOLINTBEGIN(clang-analyzer-cplusplus.NewDeleteLeaks): Google Benchmark owns what is registered.
template <class T>
void add_cases(const std::string& backend, dyt::Shape shape, const dyt::Executor* executor) {
  const std::string prefix = backend + "/" + dyt_dtype_name(dyt::dtype_of<T>) + "/" +
                             std::to_string(shape.rows) + "x" + std::to_string(shape.channels) +
                             (executor != nullptr ? "/2/" : "/1/");
  for (const auto& entry : {std::pair{"memcpy", &Case<T>::copy},
                            {"rms_norm", &Case<T>::rms_norm},
                            {"forward", &Case<T>::forward},
                            {"add_forward", &Case<T>::add_forward},
                            {"backward", &Case<T>::backward}}) {
    const auto body = [=](benchmark::State& state) {
      static std::map<int64_t, std::unique_ptr<Case<T>>> cases;  // made when first needed
      auto& data = cases[shape.rows * shape.channels];
      if (!data) data.reset(new Case<T>{shape});
      dyt::set_backend(backend);
      std::invoke(entry.second, *data, executor);
      for ([[maybe_unused]] auto iteration : state) {
        std::invoke(entry.second, *data, executor);
        benchmark::ClobberMemory();
      }
    };
    benchmark::RegisterBenchmark((prefix + entry.first).c_str(), body)
        ->Unit(benchmark::kMicrosecond)
        ->UseRealTime();
  }
}
// NOLINTEND(clang-analyzer-cplusplus.NewDeleteLeaks)

}  // namespace

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  if (!rms_norm_is_right()) return std::puts("the RMSNorm peer is wrong"), 1;
  const dyt::ThreadPool pool(2);
  for (const std::string& backend : dyt::backends()) {
    for (const dyt::Shape shape :
         {dyt::Shape{1, 4096}, {197, 768}, {2048, 768}, {4096, 4096}, {16384, 4096}}) {
      for (const dyt::Executor* executor :
           {static_cast<const dyt::Executor*>(nullptr), pool.executor()}) {
        if (executor != nullptr && shape.rows == 1) continue;
        add_cases<float>(backend, shape, executor);
        add_cases<dyt::bfloat16>(backend, shape, executor);
      }
    }
  }
  benchmark::Initialize(&argc, argv);
  benchmark::RunSpecifiedBenchmarks();
}
