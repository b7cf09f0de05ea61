// Trains one small transformer twice, with LayerNorm and with DyT, from the same weights on the
// same batches, and prints the loss and the step time of each.
#include <torch/nn/modules/container/any.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>
#include <torch/optim/adam.h>

#include <chrono>
#include <cmath>
#include <cstdio>
#include <dyt/dyt.hpp>
#include <dyt/torch.hpp>
#include <string>
#include <vector>

namespace {

namespace nn = torch::nn;
using torch::Tensor;

constexpr std::int64_t kVocabulary = 64, kLength = 32, kBatch = 16;
constexpr std::int64_t kWidth = 64, kHeads = 4, kBlocks = 2;
constexpr int kSteps = 300, kReportEvery = 50;
constexpr double kEmbeddingRms = 0.02, kLearningRate = 3e-3, kNoise = 0.1;

// All that the recipe needs to know. Each block has two residual branches.
constexpr dyt::Stream kStream{
    .width = kWidth, .depth = 2 * kBlocks, .reads_tokens = true, .embedding_rms = kEmbeddingRms};

nn::AnyModule make_norm(bool use_dyt, dyt::Role role) {
  if (!use_dyt) return nn::AnyModule(nn::LayerNorm(nn::LayerNormOptions({kWidth})));
  const dyt::Start start = dyt::starting_values(dyt::Recipe::automatic, kStream, {.role = role});
  return nn::AnyModule(
      dyt::DyT(dyt::DyTOptions(kWidth).init_alpha(start.alpha).init_weight(start.weight)));
}

class Block : public nn::Module {
 public:
  explicit Block(bool use_dyt)
      : attention_norm_(make_norm(use_dyt, dyt::Role::attention)),
        feed_forward_norm_(make_norm(use_dyt, dyt::Role::feed_forward)) {
    register_module("attention_norm", attention_norm_.ptr());
    register_module("feed_forward_norm", feed_forward_norm_.ptr());
  }

  Tensor forward(Tensor x) {
    const Tensor heads = qkv_(attention_norm_.forward(x))
                             .view({kBatch, kLength, 3, kHeads, -1})
                             .permute({2, 0, 3, 1, 4});
    const Tensor mixed =
        at::scaled_dot_product_attention(heads[0], heads[1], heads[2], {}, 0, /*is_causal=*/true);
    x = x + out_(mixed.transpose(1, 2).flatten(2));
    return x + down_(at::gelu(up_(feed_forward_norm_.forward(x))));
  }

 private:
  nn::AnyModule attention_norm_, feed_forward_norm_;
  nn::Linear qkv_ = register_module("qkv", nn::Linear(kWidth, 3 * kWidth));
  nn::Linear out_ = register_module("out", nn::Linear(kWidth, kWidth));
  nn::Linear up_ = register_module("up", nn::Linear(kWidth, 4 * kWidth));
  nn::Linear down_ = register_module("down", nn::Linear(4 * kWidth, kWidth));
};

class Transformer : public nn::Module {
 public:
  explicit Transformer(bool use_dyt) : final_norm_(make_norm(use_dyt, dyt::Role::final)) {
    torch::manual_seed(0);
    tokens_ = register_parameter("tokens", kEmbeddingRms * torch::randn({kVocabulary, kWidth}));
    positions_ = register_parameter("positions", kEmbeddingRms * torch::randn({kLength, kWidth}));
    for (int i = 0; i < kBlocks; ++i) {
      blocks_.push_back(register_module(std::to_string(i), std::make_shared<Block>(use_dyt)));
    }
    register_module("final_norm", final_norm_.ptr());
    head_ = register_module("head", nn::Linear(kWidth, kVocabulary));
    // No norm lifts the small embeddings, so the recipe has a learned scalar do it.
    const double scale = dyt::stream_scale(dyt::Recipe::automatic, kStream);
    if (use_dyt) scale_ = register_parameter("scale", torch::full({1}, scale));
  }

  Tensor forward(const Tensor& text) {
    Tensor x = at::embedding(tokens_, text) + positions_;
    if (scale_.defined()) x = x * scale_;
    for (const auto& block : blocks_) x = block->forward(x);
    return head_(final_norm_.forward(x));
  }

 private:
  Tensor tokens_, positions_, scale_;
  std::vector<std::shared_ptr<Block>> blocks_;
  nn::AnyModule final_norm_;
  nn::Linear head_ = nullptr;
};

// Each token is the successor of the one two places back, unless noise replaces it. So a model
// needs attention to predict it.
Tensor make_text(const Tensor& successors) {
  std::vector<Tensor> text;
  for (int i = 0; i <= kLength; ++i) {
    const Tensor noise = torch::randint(kVocabulary, {kBatch}, torch::kLong);
    text.push_back(
        i < 2 ? noise : noise.where(torch::rand({kBatch}) < kNoise, successors.take(text[i - 2])));
  }
  return torch::stack(text, 1);
}

// The entropy of the tokens that a model predicts. The first of them is pure noise.
double least_loss() {
  const double other = kNoise / kVocabulary;
  const double successor = 1 - kNoise + other;
  const double entropy =
      -successor * std::log(successor) - (kVocabulary - 1) * other * std::log(other);
  return (std::log(kVocabulary) + (kLength - 1) * entropy) / kLength;
}

struct Run {
  Transformer model;
  torch::optim::Adam optimizer{model.parameters(), kLearningRate};
  std::vector<double> losses, milliseconds;

  explicit Run(bool use_dyt) : model(use_dyt) {}

  void step(const Tensor& text) {
    const auto start = std::chrono::steady_clock::now();
    optimizer.zero_grad();
    const Tensor logits = model.forward(text.slice(1, 0, kLength));
    const Tensor loss = at::cross_entropy_loss(logits.flatten(0, 1), text.slice(1, 1).flatten());
    loss.backward();
    optimizer.step();
    const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
    milliseconds.push_back(time.count());
    losses.push_back(loss.item<double>());
  }

  [[nodiscard]] double recent_loss() const {
    return torch::tensor(losses).slice(0, -kReportEvery).mean().item<double>();
  }

  void report(const char* name) const {
    const auto time = [&](double share) {
      return torch::tensor(milliseconds).quantile(share).item<double>();
    };
    std::printf("%-9s  loss %.3f  step %.2f ms  (quartiles %.2f to %.2f)\n", name, recent_loss(),
                time(0.5), time(0.25), time(0.75));
  }
};

}  // namespace

int main() try {
  Run layer_norm(false), with_dyt(true);
  const Tensor successors = torch::randperm(kVocabulary, torch::kLong);
  std::printf("step  LayerNorm    DyT\n");
  for (int step = 1; step <= kSteps; ++step) {
    const Tensor text = make_text(successors);
    // The two take turns, so that a change in the machine's speed meets both.
    layer_norm.step(text);
    with_dyt.step(text);
    if (step % kReportEvery == 0) {
      std::printf("%4d  %9.3f  %5.3f\n", step, layer_norm.recent_loss(), with_dyt.recent_loss());
    }
  }
  std::printf("\nThe least possible loss is %.3f.\n", least_loss());
  layer_norm.report("LayerNorm");
  with_dyt.report("DyT");
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "train: %s\n", error.what());
  return 1;
}
