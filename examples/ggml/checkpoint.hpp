// A model's folder, as save_pretrained wrote it. Names lack the prefix "model." or "transformer.".
#pragma once

#include <ggml-cpp.h>

#include <cstdint>
#include <dyt/layer.hpp>
#include <map>
#include <memory>
#include <string>
#include <vector>

struct Checkpoint {
  // Throws for a folder that is damaged, or that needs more than model.cpp does.
  explicit Checkpoint(const std::string& folder);

  [[nodiscard]] ggml_tensor* find(const std::string& name) const;  // or nullptr
  [[nodiscard]] ggml_tensor* get(const std::string& name) const;
  // The token's bytes, or else its id if the folder has no tokenizer.
  [[nodiscard]] std::string text_of(std::int32_t token) const;

  bool is_gpt2;  // or else of the LLaMA family, as SmolLM2 is
  std::int64_t blocks, heads, cached_heads, head_size, positions;
  float eps, rope_theta;
  ggml_tensor *tokens, *head;
  std::map<std::string, dyt::Layer<float>> dyts;

  // Where the residual stream takes on a carried scale. Without one, or in version 3 of the record,
  // `encode` is null.
  struct Entrance {
    ggml_tensor* encode = nullptr;
    float alpha = 0, shift = 0;
    // By lookup table: each row's term of (sigma * alpha * gain)^2, as a table of one column.
    std::map<std::string, ggml_tensor*> squares;
  } entrance;

 private:
  void read_entrance(const std::string& basis, const std::vector<std::string>& tables);
  void load_tensors(const std::string& file);

  ggml_context_ptr context_;
  std::shared_ptr<void> values_;
  std::map<std::string, ggml_tensor*> tensors_;  // all float32, and matrices outputs x inputs
  std::map<std::int32_t, std::string> vocabulary_;
};
