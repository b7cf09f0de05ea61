// Reads from a model's outputs what its users do, in the form that the core's measures take.
#pragma once

#include <optional>

#include "measures/limits.hpp"
#include "onnx/examples.hpp"

namespace dyt::onnx {

struct Answer {
  Tensor values;  // examples x tokens x features
  std::shared_ptr<bool[]> scored;
  std::vector<std::int64_t> targets;  // for a language model
};

class Reading {
 public:
  // With no task, the names and the shapes of the outputs tell it, or else their last operators.
  Reading(const Network& original, const Examples& examples, std::optional<Task> task);

  [[nodiscard]] const Names& outputs() const { return outputs_; }
  // These need `settle` first, with the original's outputs on a batch.
  void settle(const Values& outputs, const Batch& batch);
  [[nodiscard]] Task task() const { return task_.value(); }
  [[nodiscard]] measures::Kind kind() const;
  [[nodiscard]] std::string task_name() const;
  [[nodiscard]] bool is_guessed() const { return task_ == Task::values && !is_given_; }
  [[nodiscard]] bool reads_first_token() const { return reads_first_token_; }
  [[nodiscard]] Index features() const { return features_; }

  // The outputs are named as in `names`, which go with `outputs()`.
  [[nodiscard]] Answer answer(const Values& outputs, const Names& names, const Batch& batch) const;

 private:
  [[nodiscard]] Answer embeddings(const Answer& states) const;

  const Examples& examples_;
  Names outputs_;
  std::optional<Task> task_;
  bool is_given_;
  bool are_logits_ = false, are_probabilities_ = false;
  bool opens_with_one_token_ = false, reads_first_token_ = false;
  Index features_ = 0;
};

}  // namespace dyt::onnx
