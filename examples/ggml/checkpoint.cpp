// ggml reads only GGUF, so MLX reads the safetensors file.
#include "checkpoint.hpp"

#include <mlx/io.h>
#include <mlx/ops.h>

#include <cmath>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <stdexcept>

namespace {

namespace mx = mlx::core;
using nlohmann::json;

void require(bool holds, const std::string& fault) {
  if (!holds) throw std::runtime_error(fault);
}

json read_json(const std::string& path) {
  std::ifstream file(path);
  require(file.good(), "cannot open " + path);
  return json::parse(file);
}

std::string without_prefix(const std::string& name) {
  const bool has_one = name.starts_with("model.") || name.starts_with("transformer.");
  return has_one ? name.substr(name.find('.') + 1) : name;
}

// Each setting must be absent, null, or as in `supported`.
void require_settings(const json& config, const json& supported) {
  for (const auto& [key, value] : supported.items()) {
    const json given = config.value(key, json());
    require(given.is_null() || given == value, key + " = " + given.dump() + " is not supported");
  }
}

dyt::Layer<float> read_dyt(const Checkpoint& model, const std::string& name, const json& entry) {
  const auto values = [&](const char* part, std::int64_t count) -> std::span<const float> {
    const ggml_tensor* tensor = model.get(name + part);
    require(ggml_nelements(tensor) == count, name + part + " has the wrong size");
    return {static_cast<const float*>(tensor->data), static_cast<std::size_t>(count)};
  };
  dyt::Layer<float> layer{.alpha = values(".alpha", 1)[0]};
  if (entry.at("weight")) layer.weight = values(".weight", model.tokens->ne[0]);
  if (entry.at("bias")) layer.bias = values(".bias", model.tokens->ne[0]);
  if (model.find(name + ".shift")) layer.shift = values(".shift", 1)[0];
  for (dyt_squash squash = 0; dyt_squash_name(squash) != nullptr; ++squash) {
    layer.squash = static_cast<dyt::Squash>(squash);
    if (entry.at("squash") == dyt_squash_name(squash)) return layer;
  }
  throw std::runtime_error(name + " has an unknown squash");
}

}  // namespace

Checkpoint::Checkpoint(const std::string& folder) {
  const json config = read_json(folder + "/config.json");
  is_gpt2 = config.at("model_type") == "gpt2";
  require(is_gpt2 || config.at("model_type") == "llama", "only gpt2 and llama are supported");
  const json rope = config.value("rope_parameters", config);
  require_settings(rope, {{"rope_type", "default"}, {"rope_scaling", nullptr}});
  require_settings(config, {{"activation_function", "gelu_new"},
                            {"hidden_act", "silu"},
                            {"scale_attn_weights", true},
                            {"scale_attn_by_inverse_layer_idx", false}});
  load_tensors(folder + "/model.safetensors");
  tokens = get(is_gpt2 ? "wte.weight" : "embed_tokens.weight");
  const bool tied = !find("lm_head.weight") && config.value("tie_word_embeddings", is_gpt2);
  head = tied ? tokens : get("lm_head.weight");
  blocks = config.at(is_gpt2 ? "n_layer" : "num_hidden_layers");
  heads = config.at(is_gpt2 ? "n_head" : "num_attention_heads");
  require(heads > 0, "the model has no attention heads");
  cached_heads = config.value("num_key_value_heads", heads);
  head_size = config.value("head_dim", tokens->ne[0] / heads);
  positions = config.at(is_gpt2 ? "n_positions" : "max_position_embeddings");
  eps = config.at(is_gpt2 ? "layer_norm_epsilon" : "rms_norm_eps");
  rope_theta = rope.value("rope_theta", 10000.0F);

  // An original model has no record, and runs on ggml's norms.
  const json record = config.value("dyt", json::object());
  require(record.value("version", 1) <= 4, "the DyT record is of a newer version than 4");
  for (const json& entry : record.value("layers", json::array())) {
    for (const json& path : entry.at("names")) {
      dyts[without_prefix(path)] = read_dyt(*this, without_prefix(path), entry);
    }
  }
  for (const json& part : record.value("carried", json::array())) {
    for (const json& stream : part.at("layout").at("streams")) {
      require_settings(stream, {{"form", "pre_norm"}, {"kept", json::array()}});
      if (stream.contains("form")) {
        read_entrance(without_prefix(stream.at("norms").at(0)) + ".dyt_basis.",
                      stream.at("tables"));
      } else {  // Version 3 has the basis and the offsets in its lookup tables.
        require_settings(stream, {{"entrance", nullptr}});
      }
    }
  }

  if (!std::filesystem::exists(folder + "/tokenizer.json")) return;
  const json vocabulary = read_json(folder + "/tokenizer.json").at("model").at("vocab");
  for (const auto& [text, id] : vocabulary.items()) vocabulary_[id] = text;
}

void Checkpoint::read_entrance(const std::string& basis, const std::vector<std::string>& tables) {
  require(tables.size() == (is_gpt2 ? 2 : 1),
          "sigma cannot be looked up from tokens and positions");
  const auto at = [](const ggml_tensor* matrix, std::int64_t row, std::int64_t column) {
    return static_cast<const float*>(matrix->data)[row * matrix->ne[0] + column];
  };
  const ggml_tensor* aim = get(basis + "aim");
  require(ggml_nelements(aim) == 3, basis + "aim has the wrong size");
  entrance = {.encode = get(basis + "encode"), .alpha = at(aim, 0, 0), .shift = at(aim, 0, 2)};
  for (std::size_t number = 0; number < tables.size(); ++number) {
    const std::string name = without_prefix(tables[number]);
    const ggml_tensor* table = get(name + ".weight");
    ggml_tensor* stored = get(basis + "table" + std::to_string(number));
    // Column 0 is a copy of the table's, so it shows whether column 2 is still valid.
    bool is_same = stored->ne[0] == 4 && stored->ne[1] == table->ne[1];
    for (std::int64_t row = 0; is_same && row < table->ne[1]; ++row) {
      const float copy = at(stored, row, 0);
      is_same = std::abs(at(table, row, 0) - copy) <= std::abs(copy) / 64 + 1e-6F;
    }
    require(is_same, name + " was edited after the conversion; convert the model again");
    entrance.squares[name] =
        ggml_view_2d(context_.get(), stored, 1, stored->ne[1], stored->nb[1], 2 * sizeof(float));
  }
}

void Checkpoint::load_tensors(const std::string& file) {
  using Arrays = decltype(mx::load_safetensors(file).first);
  const auto arrays = std::make_shared<Arrays>(mx::load_safetensors(file).first);
  values_ = arrays;
  const std::size_t views = 2;  // for read_entrance
  context_.reset(ggml_init({(arrays->size() + views) * ggml_tensor_overhead(), nullptr, true}));
  for (auto& [key, array] : *arrays) {
    const std::string name = without_prefix(key);
    if (array.ndim() > 2) continue;  // GPT-2's old causal masks
    // GPT-2's blocks store their matrices as inputs x outputs.
    if (is_gpt2 && name.find(".c_") != std::string::npos) array = mx::transpose(array);
    array = mx::contiguous(mx::astype(array, mx::float32));
    array.eval();
    const std::int64_t rows = array.ndim() == 2 ? array.shape(0) : 1;
    const std::int64_t columns = array.ndim() > 0 ? array.shape(-1) : 1;
    tensors_[name] = ggml_new_tensor_2d(context_.get(), GGML_TYPE_F32, columns, rows);
    tensors_[name]->data = array.data<float>();
  }
}

ggml_tensor* Checkpoint::find(const std::string& name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? nullptr : found->second;
}

ggml_tensor* Checkpoint::get(const std::string& name) const {
  require(tensors_.contains(name), "model.safetensors lacks " + name);
  return find(name);
}

// A byte-level vocabulary spells the 68 unprintable bytes as the code points from 256 on.
std::string Checkpoint::text_of(std::int32_t token) const {
  if (!vocabulary_.contains(token)) return " " + std::to_string(token);
  std::string bytes;
  for (const char32_t point : std::filesystem::path(vocabulary_.at(token)).u32string()) {
    const int index = static_cast<int>(point) - 256;
    const int moved = index <= 32 ? index : index <= 66 ? index + 94 : 173;
    bytes += static_cast<char>(index < 0 ? point : moved);
  }
  return bytes;
}
