// GPT-2 and the LLaMA family as a ggml graph, with a cache of keys and values.
#pragma once

#include <ggml-cpp.h>

#include <cstdint>
#include <map>
#include <span>
#include <string>

#include "checkpoint.hpp"

class Model {
 public:
  // The cache holds `capacity` tokens.
  Model(Checkpoint& checkpoint, std::int64_t capacity, int threads);

  // Appends the tokens, and returns the logits for the next one. They last until the next call.
  std::span<const float> read(std::span<const std::int32_t> tokens);

 private:
  ggml_tensor* embed(const std::string& table, ggml_tensor* indices);
  ggml_tensor* enter(ggml_tensor* x, const std::map<std::string, ggml_tensor*>& indices);
  ggml_tensor* norm(const std::string& name, ggml_tensor* x);
  ggml_tensor* linear(const std::string& name, ggml_tensor* x);
  ggml_tensor* attend(std::int64_t block, ggml_tensor* q, ggml_tensor* k, ggml_tensor* v);
  ggml_tensor* gpt2(ggml_tensor* tokens, ggml_tensor* positions);
  ggml_tensor* llama(ggml_tensor* tokens, ggml_tensor* positions);

  Checkpoint& checkpoint_;
  ggml_backend_ptr backend_;
  ggml_gallocr_ptr allocator_;
  ggml_context_ptr cache_;
  ggml_tensor *keys_, *values_;
  std::int64_t past_ = 0;

  ggml_context_ptr scratch_;
  ggml_context* c_ = nullptr;  // of the graph that is being built
  ggml_cgraph* graph_ = nullptr;
};
