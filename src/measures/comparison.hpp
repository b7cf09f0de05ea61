// How close a converted model is to its original. The original's output is the reference, so no
// labels are needed. comparison.cpp takes the examples in, and summary.cpp sums them up.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "dyt/base.h"
#include "measures/answers.hpp"
#include "measures/limits.hpp"
#include "measures/statistics.hpp"

namespace dyt::measures {

// Both models' outputs for a batch, each as examples x tokens x features.
//
//   embedding   one token, or two if the class token is compared as well
//   span        two features: the logits of an answer's start and of its end
//   score       one token of one feature
struct Outputs {
  std::span<const float> converted;
  std::span<const float> original;
  std::span<const bool> scored;  // examples x tokens: the tokens that count
  std::int64_t examples = 0;
  std::int64_t tokens = 0;
  std::int64_t features = 0;
  // Empty, or for each token its right class, which gives the losses. Negative if it has none.
  std::span<const std::int64_t> targets = {};
};

struct Summary {
  double mean = kUndefined;
  Interval interval;
  double median = kUndefined;  // of the examples; undefined if single ones have no value
  double worst = kUndefined;
};

// What each model answered to one example: classes, the first token, last token and type of each
// entity or span, or words. Empty for other kinds.
struct Answers {
  std::vector<std::int64_t> converted;
  std::vector<std::int64_t> original;
};

// For each example, a measure's sum and what that is divided by.
struct Totals {
  std::vector<double> amounts;
  std::vector<double> counts;

  void resize(std::size_t examples) {
    amounts.resize(examples);
    counts.resize(examples);
  }
};

// Which examples are summed up: 1 or 0 for each. Empty stands for all, and any other size throws
// std::invalid_argument.
using Subset = std::span<const double>;

class Comparison {
 public:
  // `class_names` is for Kind::entities.
  explicit Comparison(Kind kind, std::span<const std::string> class_names = {});

  // Throws std::invalid_argument, and adds nothing, if the sizes do not fit. Tokens at which the
  // original itself gives NaN do not count.
  void add(const Outputs& outputs, const dyt_executor* executor = nullptr);
  // What each model wrote for the next example that has no text yet. Equal words have equal
  // numbers, in all examples.
  void add_text(const Answers& words);

  [[nodiscard]] Kind kind() const { return kind_; }
  [[nodiscard]] std::int64_t examples() const { return std::ssize(answers_); }
  [[nodiscard]] const Answers& answers(std::int64_t example) const { return answers_.at(example); }
  // Whether the converted model gave NaN or an infinity.
  [[nodiscard]] bool overflowed() const { return overflowed_; }
  // How many examples have a token that counts.
  [[nodiscard]] std::int64_t counted_examples(Subset subset = {}) const;
  // How many of those the original does not give its commonest answer to.
  [[nodiscard]] std::int64_t varied_examples(Subset subset = {}) const;

  // Those that were measured. The ones that decide come first.
  [[nodiscard]] std::vector<Measure> measures() const;
  [[nodiscard]] std::vector<Limits> limits() const;
  [[nodiscard]] const Totals& totals(Measure measure) const { return totals_.at(measure); }
  // For each example. Empty for kappa and rank correlation.
  [[nodiscard]] std::vector<double> values(Measure measure) const;
  [[nodiscard]] double mean(Measure measure, Subset subset = {}) const;
  [[nodiscard]] double worst(Measure measure, Subset subset = {}) const;
  [[nodiscard]] Interval interval(Measure measure, Subset subset = {}) const;
  [[nodiscard]] Summary summary(Measure measure) const;
  [[nodiscard]] std::vector<std::int64_t> worst_first() const;
  // For choosing among conversions: each deciding measure's distance, in units of its limit for
  // close. A model that always answers alike, where the original does not, comes after all others.
  // Infinite after an overflow.
  [[nodiscard]] std::vector<double> distances() const;
  [[nodiscard]] double total_distance() const;

 private:
  // A measure's distance from its best value, given a weight for each example and one more. That
  // last is the weight of an imagined example, whose distance is the second argument.
  using Statistic = std::function<double(Weights, double)>;

  void add_logits(const Outputs& example, const dyt_executor* executor);
  void add_labels(const Outputs& example);
  void add_span(const Outputs& example);
  void add_embedding(const Outputs& example);
  void add_values(const Outputs& example);
  void note(Measure measure, double amount, double count = 1);
  void note_overlap(Measure measure, std::int64_t shared, std::int64_t ours, std::int64_t theirs);

  [[nodiscard]] bool has(Measure measure) const;
  [[nodiscard]] std::vector<double> weights_of(Subset subset) const;
  [[nodiscard]] std::int64_t varied_answers(bool of_original, Subset subset) const;
  [[nodiscard]] std::vector<double> sorted_distances(Measure measure, Subset subset = {}) const;
  [[nodiscard]] Statistic statistic(Measure measure) const;
  [[nodiscard]] Statistic kappa_statistic() const;

  Kind kind_;
  TagSet tags_;
  std::map<Measure, Totals> totals_;
  std::vector<Answers> answers_;
  std::vector<bool> is_counted_;
  std::vector<Answers> choices_;  // the top class at each token that counts
  std::vector<double> converted_scores_;
  std::vector<double> original_scores_;
  double original_squares_ = 0;  // the sum of each example's mean square, for the relative error
  std::size_t texts_ = 0;
  bool overflowed_ = false;
};

}  // namespace dyt::measures
