// Times two jobs in turns, and prints a line of their seconds for each round. engines.py runs it.
//   ggml_benchmark ROUNDS THREADS layer ROWS WIDTH      DyT, then rms_norm and mul
//   ggml_benchmark ROUNDS THREADS token CONVERTED ORIGINAL
#include <ggml-cpu.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <functional>
#include <iostream>
#include <random>
#include <string>
#include <vector>

#include "dyt_operator.hpp"
#include "model.hpp"

namespace {

using Jobs = std::array<std::function<void()>, 2>;

// In one graph, as in a model, so that the cost of starting a run is shared.
constexpr int kLayers = 16;
constexpr int kTokens = 4;

void race(const Jobs& jobs, int rounds, int calls, int units) {
  for (int round = -1; round < rounds; ++round) {
    std::array<double, 2> seconds{};
    for (const int job : {round & 1, ~round & 1}) {
      const auto start = std::chrono::steady_clock::now();
      for (int call = 0; call < calls; ++call) jobs.at(job)();
      const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
      seconds.at(job) = time.count() / calls / units;
    }
    if (round >= 0) std::cout << seconds[0] << ' ' << seconds[1] << '\n';
  }
}

void time_layers(int rounds, int threads, std::int64_t rows, std::int64_t width) {
  const ggml_backend_ptr backend(ggml_backend_cpu_init());
  ggml_backend_cpu_set_n_threads(backend.get(), threads);
  const ggml_context_ptr inputs(ggml_init({(rows + 1) * width * sizeof(float) + 4096, {}, false}));
  ggml_tensor* x = ggml_new_tensor_2d(inputs.get(), GGML_TYPE_F32, width, rows);
  ggml_tensor* weight = ggml_new_tensor_1d(inputs.get(), GGML_TYPE_F32, width);
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  std::generate_n(static_cast<float*>(x->data), rows * width, [&] { return normal(random); });
  const std::span weights(static_cast<float*>(weight->data), width);
  std::ranges::fill(weights, 2.5F);
  dyt::Layer<float> layer{.alpha = 0.5F, .weight = weights};

  const ggml_context_ptr context(ggml_init({std::size_t{1} << 20, nullptr, true}));
  ggml_context* c = context.get();
  std::array<ggml_gallocr_ptr, 2> memory;
  Jobs jobs;
  for (const int job : {0, 1}) {
    ggml_tensor* y = x;
    for (int depth = 0; depth < kLayers; ++depth) {
      y = job == 0 ? ggml_dyt(c, y, layer) : ggml_mul(c, ggml_rms_norm(c, y, 1e-5F), weight);
    }
    ggml_cgraph* graph = ggml_new_graph(c);
    ggml_build_forward_expand(graph, y);
    memory.at(job).reset(ggml_gallocr_new(ggml_backend_cpu_buffer_type()));
    ggml_gallocr_alloc_graph(memory.at(job).get(), graph);
    jobs.at(job) = [&backend, graph] { ggml_backend_graph_compute(backend.get(), graph); };
  }
  race(jobs, rounds, static_cast<int>((1 << 20) / (rows * width + 2048) + 1), kLayers);
}

void time_tokens(int rounds, int threads, const std::string& first, const std::string& second) {
  Checkpoint converted(first);
  Checkpoint original(second);
  Model ours(converted, std::int64_t{kTokens} * (rounds + 1), threads);
  Model theirs(original, std::int64_t{kTokens} * (rounds + 1), threads);
  const std::array<std::int32_t, 1> token{1};
  race({[&] { ours.read(token); }, [&] { theirs.read(token); }}, rounds, kTokens, 1);
}

}  // namespace

int main(int count, char** arguments) {  // NOLINT(bugprone-exception-escape)
  const std::vector<std::string> words(arguments + 1, arguments + count);
  const int rounds = std::stoi(words.at(0));
  const int threads = std::stoi(words.at(1));
  if (words.at(2) == "layer") {
    time_layers(rounds, threads, std::stol(words.at(3)), std::stol(words.at(4)));
  } else {
    time_tokens(rounds, threads, words.at(3), words.at(4));
  }
}
