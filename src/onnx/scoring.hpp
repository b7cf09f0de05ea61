// Compares a model with its original, and gathers the evidence for the core's verdict.
#pragma once

#include "measures/comparison.hpp"
#include "onnx/answers.hpp"
#include "onnx/runtime.hpp"

namespace dyt::onnx {

class Scorer {
 public:
  // Models run as users would if `as_deployed`, which takes more memory.
  Scorer(const Network& original, const Examples& examples, std::optional<Task> task,
         bool as_deployed);

  [[nodiscard]] const Reading& reading() const { return reading_; }

  measures::Comparison compare(const Network& other, const std::vector<LazyBatch>& batches);

  // As many of the held-out examples as the verdict needs.
  [[nodiscard]] std::vector<Index> enough_of(std::vector<Index> examples) const;

  // With the stress tests. `positions` is the longest text that the model takes, or 0.
  Quality judge(const Network& other, const std::vector<Index>& examples, Index positions,
                const Progress& progress);

 private:
  struct Model {
    Program program;
    Names outputs;
  };

  [[nodiscard]] Model open(const Network& network) const;
  measures::Comparison compare(Model& other, const std::vector<LazyBatch>& batches,
                               const Progress& progress);

  const Examples& examples_;
  bool as_deployed_;
  Names all_outputs_;
  Reading reading_;
  Model original_;
  ThreadPool pool_;
};

// Of a batch to score. Its logits may be a hundred times as large as its stream.
inline constexpr Index kScoredTokens = 384;

}  // namespace dyt::onnx
