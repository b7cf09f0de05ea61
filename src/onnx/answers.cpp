#include "onnx/answers.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "onnx/refusal.hpp"

namespace dyt::onnx {
namespace {

// The last node before the value that does more than hand it on, or add a bias.
const Node* last_operator(const Network& network, const std::string& value) {
  const Wiring wiring(network);
  const Node* node = wiring.writer(value);
  while (node != nullptr && node->input_size() > 0 &&
         is_one_of(*node, {"Identity", "Cast", "Reshape", "Squeeze", "Add"})) {
    const bool is_second = node->input_size() > 1 && network.constants.contains(node->input(0));
    node = wiring.writer(node->input(is_second ? 1 : 0));
  }
  return node;
}

// As [CLS] is, in all of the first examples.
bool have_one_first_token(const Examples& examples) {
  constexpr std::size_t enough = 16;
  std::vector<Index> some = examples.all();
  if (examples.ids_input().empty()) return false;
  some.resize(std::min(some.size(), enough));
  const auto opens_alike = [&](Index each) {
    return examples.ids_of(each)[0] == examples.ids_of(some[0])[0];
  };
  return std::ranges::all_of(some, opens_alike);
}

Answer all_scored(Tensor values) {
  const Index count = values.shape[0] * values.shape[1];
  const std::shared_ptr<bool[]> scored(new bool[count]);
  std::fill_n(scored.get(), count, true);
  return {std::move(values), scored, {}};
}

}  // namespace

Reading::Reading(const Network& original, const Examples& examples, std::optional<Task> task)
    : examples_(examples),
      task_(task),
      is_given_(task.has_value()),
      opens_with_one_token_(have_one_first_token(examples)) {
  Names names;
  for (const auto& output : original.header.graph().output()) {
    if (is_real(output.type().tensor_type().elem_type())) names.push_back(output.name());
  }
  if (names.empty()) refuse("the model has no output in floating point to score");
  const auto has = [&](const char* name) { return std::ranges::count(names, name) > 0; };
  if (task_ == Task::span || (!task_ && has("start_logits") && has("end_logits"))) {
    if (names.size() < 2)
      refuse("the task span needs two outputs, and the model has only {}", names[0]);
    task_ = Task::span;
    outputs_ = has("start_logits") && has("end_logits") ? Names{"start_logits", "end_logits"}
                                                        : Names{names[0], names[1]};
    return;
  }
  const std::array preferred{"logits", "sentence_embedding", "last_hidden_state"};
  const auto* const found = std::ranges::find_if(preferred, has);
  outputs_ = {found == preferred.end() ? names[0] : *found};
  const std::string& name = outputs_[0];
  const Node* last = last_operator(original, name);
  const bool is_state =
      name.find("embed") != std::string::npos || name.find("hidden") != std::string::npos;
  are_probabilities_ = last != nullptr && last->op_type() == "Softmax";
  are_logits_ =
      name.ends_with("logits") || are_probabilities_ ||
      (!is_state && last != nullptr && is_one_of(*last, {"Gemm", "MatMul", "LogSoftmax"}));
}

void Reading::settle(const Values& outputs, const Batch& batch) {
  const Shape& shape = outputs.at(outputs_[0]).shape;
  if (shape.empty() || shape[0] != batch.rows || element_count(shape) == 0) {
    refuse("the output {} has the shape ({}), whose first axis is not the {} examples", outputs_[0],
           fmt::join(shape, ", "), batch.rows);
  }
  features_ = shape.size() == 1 ? 1 : shape.back();
  const std::string& ids = examples_.ids_input();
  const Tensor tokens = ids.empty() ? Tensor::zeros(kInt64, {1}) : batch.inputs.at(ids).to(kInt64);
  const bool covers_ids = !ids.empty() && features_ > std::ranges::max(tokens.as<Index>());
  if (task_) {
    const bool is_one_number = element_count(shape) == batch.rows;
    if (is_one_number != (task_ == Task::score) && task_ != Task::values) {
      refuse("the output {} has the shape ({}), which does not suit the task {}", outputs_[0],
             fmt::join(shape, ", "), task_name());
    }
  } else if (element_count(shape) == batch.rows) {
    task_ = Task::score;
  } else if (shape.size() > 3) {
    task_ = Task::values;
  } else if (!are_logits_) {
    task_ = Task::embedding;
  } else if (shape.size() == 3 && (covers_ids || batch.decoder_tokens.length == shape[1])) {
    task_ = Task::language;
  } else {
    task_ = shape.size() == 2 || outputs_[0].ends_with("logits") ? Task::classes : Task::values;
  }
  // A vision transformer has a square of patches, and one token more if it has a class token.
  const Index patches = shape.size() == 3 ? shape[1] - 1 : 0;
  const Index side = std::lround(std::sqrt(patches));
  const bool is_of_pictures = batch.inputs.begin()->second.shape.size() == 4;
  reads_first_token_ = task_ == Task::embedding ? is_of_pictures && side * side == patches
                                                : shape.size() <= 2 && task_ != Task::span;
}

measures::Kind Reading::kind() const {
  using enum measures::Kind;
  return std::array{next_token, classes, score, span, embedding, values}.at(
      static_cast<std::size_t>(task()));
}

std::string Reading::task_name() const {
  return std::array{"language", "classes", "score", "span", "embedding", "values"}.at(
      static_cast<std::size_t>(task()));
}

// Users of a ViT read its class token. Those of a BERT read that or the mean.
Answer Reading::embeddings(const Answer& states) const {
  const Index tokens = states.values.shape[1], width = states.values.shape[2];
  const Index count = opens_with_one_token_ ? 2 : 1;
  Answer result = all_scored(Tensor::zeros(kFloat, {states.values.shape[0], count, width}));
  for (Index example = 0; example < states.values.shape[0]; ++example) {
    const std::span<const bool> real(&states.scored[example * tokens],
                                     reads_first_token_ ? 1 : tokens);
    const auto state = [&](Index token) {
      return states.values.as<float>().subspan((example * tokens + token) * width, width);
    };
    const converter::Row pooled =
        result.values.as<float>().subspan(example * count * width, count * width);
    const float share = 1 / static_cast<float>(std::ranges::count(real, true));
    for (Index token = std::ssize(real) - 1; token >= 0; --token) {
      if (!real[token]) continue;
      converter::add_scaled(pooled.first(width), state(token), share);
      if (count == 2) std::ranges::copy(state(token), pooled.last(width).begin());
    }
  }
  return result;
}

Answer Reading::answer(const Values& outputs, const Names& names, const Batch& batch) const {
  Tensor values = outputs.at(names[0]).to(kFloat);
  if (task_ == Task::span) {
    const Tensor starts = values, ends = outputs.at(names[1]).to(kFloat);
    if (ends.shape != starts.shape)
      refuse("the outputs {} and {} differ in shape", names[0], names[1]);
    values = Tensor::zeros(kFloat, {batch.rows, starts.size() / batch.rows, 2});
    for (Index i = 0; i < values.size(); ++i)
      values.as<float>()[i] = (i % 2 == 0 ? starts : ends).as<float>()[i / 2];
  }
  if (are_probabilities_ && task_ != Task::values && task_ != Task::embedding) {
    for (float& value : values.as<float>()) value = std::log(std::max(value, 1e-30F));
  }
  const Index width = values.shape.size() > 1 ? std::max<Index>(values.shape.back(), 1) : 1;
  const Index tokens = values.size() / batch.rows / width;
  const bool has_tokens = values.shape.size() > 2;
  values.shape = {batch.examples, tokens, width};

  Answer result = all_scored(values);
  const Mask& mask = batch.decoder_tokens.length > 0 ? batch.decoder_tokens : batch.tokens;
  const bool is_masked = has_tokens && mask.length == tokens;
  if (is_masked) std::copy_n(mask.real.begin(), batch.examples * tokens, result.scored.get());
  if (task_ == Task::embedding && has_tokens) return embeddings(result);
  if (task_ == Task::language && is_masked && examples_.are_plain_texts()) {
    const Tensor ids = batch.inputs.at(examples_.ids_input()).to(kInt64);
    for (Index i = 1; i <= batch.examples * tokens; ++i) {
      const bool has_next = i % tokens > 0 && mask.real[i] != 0 && ids.as<Index>()[i] < width;
      result.targets.push_back(has_next ? ids.as<Index>()[i] : -1);
    }
  }
  return result;
}

}  // namespace dyt::onnx
