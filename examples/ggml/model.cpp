// What a converted model needs beyond the original is all in embed, enter, norm and linear.
#include "model.hpp"

#include <ggml-cpu.h>

#include <cmath>
#include <numeric>
#include <stdexcept>

#include "dyt_operator.hpp"

// The scale multiplies what was looked up, but not an output layer that is tied to the table.
ggml_tensor* Model::embed(const std::string& table, ggml_tensor* indices) {
  ggml_tensor* x = ggml_get_rows(c_, checkpoint_.get(table + ".weight"), indices);
  ggml_tensor* scale = checkpoint_.find(table + ".dyt_scale.scale");
  return scale ? ggml_mul(c_, x, scale) : x;
}

// Takes the embeddings to the basis of a carried scale, and adds each token's offset. Sigma is
// looked up with each table's `indices`, so there is no reduction.
ggml_tensor* Model::enter(ggml_tensor* x, const std::map<std::string, ggml_tensor*>& indices) {
  const auto& [encode, alpha, shift, squares] = checkpoint_.entrance;
  if (!encode) return x;
  ggml_tensor* square = nullptr;
  for (const auto& [table, rows] : indices) {
    ggml_tensor* term = ggml_get_rows(c_, squares.at(table), rows);
    square = square ? ggml_add(c_, square, term) : term;
  }
  // offset = (acosh(sqrt(ratio)) - shift) / alpha, where ratio = max(sigma * alpha * gain, 1.04)
  ggml_tensor* ratio = ggml_sqrt(c_, ggml_clamp(c_, square, 1.04F * 1.04F, INFINITY));
  ggml_tensor* sinh = ggml_sqrt(c_, ggml_scale_bias(c_, ratio, 1, -1));
  ggml_tensor* acosh = ggml_log(c_, ggml_add(c_, ggml_sqrt(c_, ratio), sinh));
  ggml_tensor* offset = ggml_scale_bias(c_, acosh, 1 / alpha, -shift / alpha);
  return ggml_add(c_, ggml_mul_mat(c_, encode, x), offset);
}

ggml_tensor* Model::norm(const std::string& name, ggml_tensor* x) {
  if (!checkpoint_.dyts.contains(name)) {  // a norm that was kept
    x = (checkpoint_.is_gpt2 ? ggml_norm : ggml_rms_norm)(c_, x, checkpoint_.eps);
    x = ggml_mul(c_, x, checkpoint_.get(name + ".weight"));
    return checkpoint_.is_gpt2 ? ggml_add(c_, x, checkpoint_.get(name + ".bias")) : x;
  }
  x = ggml_dyt(c_, x, checkpoint_.dyts.at(name));
  if (ggml_tensor* gain = checkpoint_.find(name + ".gain")) x = ggml_mul(c_, x, gain);
  return checkpoint_.find(name + ".dyt_exit.weight") ? linear(name + ".dyt_exit", x) : x;
}

// Any linear layer may have gained a bias, and a feed-forward block neurons, whatever the config
// says.
ggml_tensor* Model::linear(const std::string& name, ggml_tensor* x) {
  x = ggml_mul_mat(c_, checkpoint_.get(name + ".weight"), x);
  ggml_tensor* bias = checkpoint_.find(name + ".bias");
  return bias ? ggml_add(c_, x, bias) : x;
}

// q, k and v are head size x heads x tokens. The cache has the tokens of one head together.
ggml_tensor* Model::attend(std::int64_t block, ggml_tensor* q, ggml_tensor* k, ggml_tensor* v) {
  const std::int64_t size = k->ne[0], heads = k->ne[1], count = k->ne[2];
  const auto keys = [&](std::int64_t first, std::int64_t length) {
    const std::size_t* step = keys_->nb;
    return ggml_view_3d(c_, keys_, size, length, heads, step[1], step[2],
                        block * step[3] + first * step[1]);
  };
  const auto values = [&](std::int64_t first, std::int64_t length) {
    const std::size_t* step = values_->nb;
    return ggml_view_3d(c_, values_, length, size, heads, step[1], step[2],
                        block * step[3] + first * step[0]);
  };
  k = ggml_cpy(c_, ggml_permute(c_, k, 0, 2, 1, 3), keys(past_, count));
  v = ggml_cpy(c_, ggml_permute(c_, v, 1, 2, 0, 3), values(past_, count));
  for (ggml_tensor* stored : {k, v}) ggml_build_forward_expand(graph_, stored);

  ggml_tensor* scores = ggml_mul_mat(c_, keys(0, past_ + count), ggml_permute(c_, q, 0, 2, 1, 3));
  scores = ggml_diag_mask_inf(c_, scores, static_cast<int>(past_));
  scores = ggml_soft_max_ext(c_, scores, nullptr, 1 / std::sqrt(static_cast<float>(size)), 0);
  ggml_tensor* mixed = ggml_mul_mat(c_, values(0, past_ + count), scores);
  return ggml_cont_2d(c_, ggml_permute(c_, mixed, 0, 2, 1, 3), size * q->ne[1], count);
}

ggml_tensor* Model::gpt2(ggml_tensor* tokens, ggml_tensor* positions) {
  ggml_tensor* x = ggml_add(c_, embed("wte", tokens), embed("wpe", positions));
  x = enter(x, {{"wte", tokens}, {"wpe", positions}});
  for (std::int64_t block = 0; block < checkpoint_.blocks; ++block) {
    const std::string at = "h." + std::to_string(block) + ".";
    ggml_tensor* qkv = linear(at + "attn.c_attn", norm(at + "ln_1", x));
    const auto third = [&](int index) {
      return ggml_view_3d(c_, qkv, checkpoint_.head_size, checkpoint_.heads, x->ne[1],
                          checkpoint_.head_size * sizeof(float), qkv->nb[1], index * x->nb[1]);
    };
    x = ggml_add(c_, x, linear(at + "attn.c_proj", attend(block, third(0), third(1), third(2))));

    // GELU by its formula, since ggml_gelu rounds to float16.
    ggml_tensor* h = linear(at + "mlp.c_fc", norm(at + "ln_2", x));
    ggml_tensor* slope = ggml_scale_bias(c_, ggml_sqr(c_, h), 0.07135482F, 1.5957692F);
    h = ggml_mul(c_, h, ggml_sigmoid(c_, ggml_mul(c_, h, slope)));
    x = ggml_add(c_, x, linear(at + "mlp.c_proj", h));
  }
  return norm("ln_f", x);
}

ggml_tensor* Model::llama(ggml_tensor* tokens, ggml_tensor* positions) {
  ggml_tensor* x = enter(embed("embed_tokens", tokens), {{"embed_tokens", tokens}});
  const std::int64_t size = checkpoint_.head_size;
  const auto rotate = [&](ggml_tensor* heads) {
    return ggml_rope_ext(c_, heads, positions, nullptr, static_cast<int>(size), GGML_ROPE_TYPE_NEOX,
                         0, checkpoint_.rope_theta, 1, 0, 1, 0, 0);
  };
  for (std::int64_t block = 0; block < checkpoint_.blocks; ++block) {
    const std::string at = "layers." + std::to_string(block) + ".";
    ggml_tensor* h = norm(at + "input_layernorm", x);
    const auto heads = [&](const char* name) {
      ggml_tensor* all = linear(at + "self_attn." + name, h);
      return ggml_reshape_3d(c_, all, size, all->ne[0] / size, all->ne[1]);
    };
    h = attend(block, rotate(heads("q_proj")), rotate(heads("k_proj")), heads("v_proj"));
    x = ggml_add(c_, x, linear(at + "self_attn.o_proj", h));

    h = norm(at + "post_attention_layernorm", x);
    h = ggml_swiglu_split(c_, linear(at + "mlp.gate_proj", h), linear(at + "mlp.up_proj", h));
    x = ggml_add(c_, x, linear(at + "mlp.down_proj", h));
  }
  return norm("norm", x);
}

Model::Model(Checkpoint& checkpoint, std::int64_t capacity, int threads)
    : checkpoint_(checkpoint),
      backend_(ggml_backend_cpu_init()),
      allocator_(ggml_gallocr_new(ggml_backend_cpu_buffer_type())) {
  if (capacity > checkpoint.positions) {
    throw std::invalid_argument("the model takes at most " + std::to_string(checkpoint.positions) +
                                " tokens");
  }
  ggml_backend_cpu_set_n_threads(backend_.get(), threads);
  const std::int64_t size = checkpoint.head_size, heads = checkpoint.cached_heads;
  const std::size_t bytes = capacity * size * heads * checkpoint.blocks * sizeof(float);
  cache_.reset(ggml_init({2 * (bytes + 2 * ggml_tensor_overhead()), nullptr, false}));
  keys_ = ggml_new_tensor_4d(cache_.get(), GGML_TYPE_F32, size, capacity, heads, checkpoint.blocks);
  values_ =
      ggml_new_tensor_4d(cache_.get(), GGML_TYPE_F32, capacity, size, heads, checkpoint.blocks);
}

std::span<const float> Model::read(std::span<const std::int32_t> tokens) {
  const std::int64_t count = std::ssize(tokens);
  if (count == 0 || past_ + count > keys_->ne[1]) {
    throw std::invalid_argument("there are no tokens, or more than the cache holds");
  }
  for (const std::int32_t token : tokens) {
    if (token >= 0 && token < checkpoint_.tokens->ne[1]) continue;
    throw std::invalid_argument("the vocabulary has no token " + std::to_string(token));
  }
  const std::size_t nodes = 64 * (checkpoint_.blocks + 1);
  const std::size_t bytes =
      nodes * ggml_tensor_overhead() + ggml_graph_overhead_custom(nodes, false);
  scratch_.reset(ggml_init({bytes, nullptr, true}));
  c_ = scratch_.get();
  graph_ = ggml_new_graph_custom(c_, nodes, false);

  ggml_tensor* ids = ggml_new_tensor_1d(c_, GGML_TYPE_I32, count);
  ggml_tensor* positions = ggml_new_tensor_1d(c_, GGML_TYPE_I32, count);
  for (ggml_tensor* input : {ids, positions}) ggml_set_input(input);
  ggml_tensor* x = checkpoint_.is_gpt2 ? gpt2(ids, positions) : llama(ids, positions);
  ggml_tensor* last = ggml_view_1d(c_, x, x->ne[0], (count - 1) * x->nb[1]);
  ggml_tensor* logits = ggml_mul_mat(c_, checkpoint_.head, last);
  if (ggml_tensor* bias = checkpoint_.find("lm_head.bias")) logits = ggml_add(c_, logits, bias);
  ggml_build_forward_expand(graph_, logits);
  if (!ggml_gallocr_alloc_graph(allocator_.get(), graph_)) throw std::bad_alloc();

  ggml_backend_tensor_set(ids, tokens.data(), 0, tokens.size_bytes());
  auto* position = static_cast<std::int32_t*>(positions->data);
  std::iota(position, position + count, past_);
  if (ggml_backend_graph_compute(backend_.get(), graph_) != GGML_STATUS_SUCCESS) {
    throw std::runtime_error("ggml failed to compute the graph");
  }
  past_ += count;
  return {static_cast<const float*>(logits->data), static_cast<std::size_t>(logits->ne[0])};
}
