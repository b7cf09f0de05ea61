// Values and gradients, on any device.
#pragma once

#include <ATen/Parallel.h>
#include <c10/core/StreamGuard.h>
#include <torch/csrc/autograd/forward_grad.h>
#include <torch/version.h>

#include <future>
#include <random>
#include <thread>

#include "oracle.hpp"

namespace cases {

using namespace oracle;
using dyt::DyTOptions;

inline at::TensorOptions floats(at::Device device) { return at::device(device).dtype(at::kFloat); }

inline bool kernels_serve(const Tensor& x) {
  const bool gives_streams = TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 11;
  return x.is_cpu() ||
         (gives_streams && dyt_cuda_architectures() != nullptr && x.dtype() != at::kDouble);
}

inline bool came_from_the_kernels(const Tensor& y) {
  return y.grad_fn()->name().find("DyTFunction") != std::string::npos;
}

inline void every_squash_and_dtype_is_right_on_the_kernels(at::Device device) {
  const at::ScalarType pairs[][2] = {{at::kFloat, at::kFloat},       {at::kDouble, at::kDouble},
                                     {at::kBFloat16, at::kBFloat16}, {at::kHalf, at::kHalf},
                                     {at::kBFloat16, at::kFloat},    {at::kFloat, at::kHalf}};
  for (dyt_squash squash = 0; squash < DYT_SQUASH_COUNT; ++squash) {
    for (const auto& [of_x, of_parameters] : pairs) {
      for (const bool first : {false, true}) {
        const auto options = DyTOptions(first ? 7 : 33).squash(dyt::Squash{squash});
        const Tensor x = 2 * torch::randn({3, 7, 33}, floats(device).dtype(of_x));
        const Tensor y = expect_matches(random_layer(DyTOptions(options).channels_first(first),
                                                     floats(device).dtype(of_parameters)),
                                        x);
        EXPECT(came_from_the_kernels(y) == kernels_serve(x));
      }
    }
  }
}

// Any rank and options, sizes from 0, and permuted, sliced, expanded or negated memory.
inline void random_shapes_and_views_are_right(at::Device device) {
  std::mt19937 random(1);
  const auto below = [&](std::int64_t end) { return static_cast<std::int64_t>(random() % end); };
  const auto random_view = [&](const std::vector<std::int64_t>& sizes) {
    const Tensor dense = torch::randn(sizes, device);
    const std::int64_t axis = below(dense.dim());
    const Tensor views[] = {dense, dense.movedim(axis, -1).contiguous().movedim(-1, axis),
                            torch::stack({dense, dense}, -1).select(-1, 1),
                            dense.sum(axis, true).expand(sizes), dense._neg_view()};
    return views[below(std::ssize(views))];
  };
  for (int trial = 0; trial < 300; ++trial) {
    const bool first = below(2) == 0;
    const std::int64_t axes = 1 + below(2);
    const std::int64_t others = below(3);
    std::vector<std::int64_t> sizes(axes + others + (first ? 1 : 0));
    for (std::int64_t& size : sizes) size = below(20) == 0 ? 0 : 1 + below(9);
    const auto covered = sizes.begin() + (first ? 1 : others);
    const auto options = DyTOptions(std::vector(covered, covered + axes))
                             .channels_first(first)
                             .elementwise_affine(below(4) != 0)
                             .bias(below(2) == 0)
                             .per_channel(below(2) == 0)
                             .squash(static_cast<dyt::Squash>(below(DYT_SQUASH_COUNT)));
    const Tensor x = random_view(sizes);
    const Tensor y = expect_matches(random_layer(options, floats(device)), x, random_view(sizes));
    EXPECT(y.is_contiguous() || (first && y.movedim(1, -1).is_contiguous()));
  }
}

inline void each_example_may_have_its_own_weight_and_bias(at::Device device) {
  for (const bool first : {false, true}) {
    const auto options = DyTOptions(6).elementwise_affine(false).channels_first(first);
    const dyt::DyT layer = random_layer(options, floats(device));
    const Tensor dense = torch::randn({3, 6, 6}, device).requires_grad_();
    const Tensor modulation = torch::randn({3, 12}, device).requires_grad_();
    for (const Tensor& x : {dense, dense.mT()}) {
      const Tensors parts = modulation.unsqueeze(first ? 2 : 1).chunk(2, first ? 1 : 2);
      const Tensor y = layer->modulated(x, parts[0], parts[1]);
      const Tensor right = exact(layer, x) * wide(parts[0]) + wide(parts[1]);
      expect_near("y", y, right, 8);
      const Tensors inputs{dense, modulation, layer->alpha};
      const Tensors found = torch::autograd::grad({y.sin().sum()}, inputs, {}, true);
      const Tensors wanted = torch::autograd::grad({right.sin().sum()}, inputs, {}, true);
      for (std::size_t i = 0; i < inputs.size(); ++i) {
        expect_near("a gradient", found[i], wanted[i], 100);
      }
    }
  }
}

inline void an_image_keeps_its_memory_format(at::Device device) {
  dyt::DyT layer = random_layer(DyTOptions(6).channels_first(true), floats(device));
  const Tensor x = torch::randn({2, 6, 5, 4}, device).contiguous(at::MemoryFormat::ChannelsLast);
  EXPECT(expect_matches(layer, x).strides() == x.strides());
  layer(x).relu_().sum().backward();
  const Tensor wanted = torch::autograd::grad({exact(layer, x).relu().sum()}, {layer->bias})[0];
  expect_near("the gradient after a change in place", layer->bias.grad(), wanted, 40);
}

inline void second_derivatives_are_right(at::Device device) {
  for (int trial = 0; trial < 4 * DYT_SQUASH_COUNT; ++trial) {
    const auto options = DyTOptions(4).squash(dyt::Squash{trial / 4}).channels_first(trial % 2 > 0);
    const auto kind = floats(device).dtype(trial % 4 < 2 ? at::kFloat : at::kDouble);
    dyt::DyT layer = random_layer(options, kind);
    layer->bias.requires_grad_(trial % 3 != 0);
    const Tensor x = torch::randn({2, 4, 4}, kind).requires_grad_();
    const Tensors inputs = inputs_of(layer, x);
    const auto penalty_gradients = [&](const Tensor& y) {
      Tensor penalty = torch::zeros({}, kind);
      for (const Tensor& first : torch::autograd::grad({y.sin().sum()}, inputs, {}, true, true)) {
        penalty = penalty + first.sin().sum();
      }
      return torch::autograd::grad({penalty}, inputs);
    };
    const Tensors found = penalty_gradients(layer(x));
    const Tensors wanted = penalty_gradients(exact(layer, x));
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      expect_near("a second derivative", found[i], wanted[i], 300);
    }
  }
}

inline void forward_mode_gradients_are_right(at::Device device) {
  dyt::DyT layer = random_layer(9, floats(device));
  const Tensor x = torch::randn({4, 9}, device).requires_grad_();
  const Tensor tangent = torch::randn_like(x);
  const auto level = static_cast<std::int64_t>(torch::autograd::forward_ad::enter_dual_level());
  const Tensor found =
      std::get<1>(at::_unpack_dual(layer(at::_make_dual(x, tangent, level)), level));
  torch::autograd::forward_ad::exit_dual_level(level);
  // The Jacobian is diagonal, so it is its own transpose.
  expect_near("the tangent", found,
              torch::autograd::grad({exact(layer, x)}, {x}, {wide(tangent)})[0], 8);
}

inline void inference_gives_the_same_bits_and_no_graph(at::Device device) {
  dyt::DyT layer = random_layer(40, floats(device));
  const Tensor x = torch::randn({5, 40}, device);
  const Tensor recorded = layer(x);
  const c10::InferenceMode inference;
  const Tensor y = layer(x.clone());
  EXPECT(recorded.requires_grad() && !y.requires_grad() && y.equal(recorded));
}

inline void the_thread_count_changes_no_bit(at::Device device) {
  dyt::DyT layer = random_layer(768, floats(device));
  const Tensor x = torch::randn({600, 768}, device).requires_grad_();
  const Tensor dy = torch::randn_like(x);
  const auto results_on = [&](int threads) {
    at::set_num_threads(threads);
    const Tensor y = layer(x);
    Tensors results = torch::autograd::grad({y}, inputs_of(layer, x), {dy});
    results.push_back(y);
    return results;
  };
  const Tensors shared = results_on(3);
  std::thread::id workers[2];
  const dyt_task note = [](std::int64_t begin, std::int64_t, void* ids) {
    static_cast<std::thread::id*>(ids)[begin] = std::this_thread::get_id();
  };
  EXPECT(dyt::detail::libtorch::kATenThreads.parallel_for(nullptr, 2, note, workers) == 0);
  EXPECT(workers[1] != std::thread::id() && workers[0] != workers[1]);
  const Tensors alone = results_on(1);
  for (std::size_t i = 0; i < alone.size(); ++i) EXPECT(alone[i].equal(shared[i]));
  expect_matches(layer, x, dy);
}

inline void threads_may_share_a_layer(at::Device device) {
  const dyt::DyT layer = random_layer(96, floats(device));
  std::vector<std::future<void>> callers(4);
  for (std::future<void>& caller : callers) {
    caller = std::async(std::launch::async, [&] {
      for (int call = 0; call < 10; ++call) expect_matches(layer, torch::randn({50, 96}, device));
    });
  }
  for (std::future<void>& caller : callers) caller.get();
}

// The tracer would record a kernel's output as an empty tensor.
inline void a_trace_records_the_formula(at::Device device) {
  const dyt::DyT layer = random_layer(9, floats(device));
  const Tensor x = torch::randn({4, 9}, device);
  const c10::impl::IncludeDispatchKeyGuard tracing(c10::DispatchKey::Tracer);
  EXPECT(!came_from_the_kernels(expect_matches(layer, x)));
}

// A kernel on another stream would read x before the products ahead of it had ended.
inline void work_goes_on_the_current_stream(at::Device device) {
  dyt::DyT layer = random_layer(256, floats(device));
  const Tensor values = torch::randn({64, 256}, device);
  const Tensor large = torch::zeros({device.is_cpu() ? 8 : 8192, 8192}, device);
  const Tensor right = exact(layer, values);
  const c10::impl::VirtualGuardImpl backend(device.type());
  const c10::StreamGuard guard(device.is_cpu() ? backend.getStream(device)
                                               : backend.getStreamFromGlobalPool(values.device()));
  // The first round fills the allocator's cache: a new allocation may wait for the device.
  for (int round = 0; round < 2; ++round) {
    const Tensor x = torch::zeros_like(values);
    x.copy_(values + large.mm(large.t()).sum());
    expect_near("y", layer(x), right, 4);
    expect_matches(layer, x);
  }
}

}  // namespace cases
