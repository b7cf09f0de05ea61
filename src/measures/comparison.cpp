#include "measures/comparison.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <iterator>
#include <limits>
#include <stdexcept>

#include "common/parallel.hpp"
#include "measures/distributions.hpp"

namespace dyt::measures {
namespace {

// Fewer logits than this are not worth a second thread.
constexpr std::size_t kLogitsForThreads = 1 << 16;

void check_sizes(Kind kind, const Outputs& outputs, const TagSet& tags) {
  const auto require = [](bool holds, const char* message) {
    if (!holds) throw std::invalid_argument(message);
  };
  const std::int64_t rows = outputs.examples * outputs.tokens;
  require(outputs.examples >= 0 && outputs.tokens > 0 && outputs.features > 0,
          "the outputs have no tokens or no features");
  require(std::ssize(outputs.original) == rows * outputs.features &&
              outputs.converted.size() == outputs.original.size(),
          "both outputs must be examples x tokens x features");
  require(std::ssize(outputs.scored) == rows, "scored must be examples x tokens");
  require(outputs.targets.empty() || std::ssize(outputs.targets) == rows,
          "targets must be examples x tokens");
  require(std::ranges::all_of(outputs.targets, [&](auto i) { return i < outputs.features; }),
          "a target is none of the model's classes");
  require(kind != Kind::embedding || outputs.tokens <= 2, "embeddings must be pooled");
  require(kind != Kind::span || outputs.features == 2, "a span needs a start and an end");
  require(kind != Kind::score || outputs.tokens * outputs.features == 1, "a score is one number");
  require(kind != Kind::entities || outputs.features == tags.size(), "each class needs a name");
}

Outputs example_of(const Outputs& batch, std::int64_t index) {
  const auto part = [&](auto all, std::int64_t size) {
    return all.empty() ? all : all.subspan(index * size, size);
  };
  return {part(batch.converted, batch.tokens * batch.features),
          part(batch.original, batch.tokens * batch.features),
          part(batch.scored, batch.tokens),
          1,
          batch.tokens,
          batch.features,
          part(batch.targets, batch.tokens)};
}

struct Token {
  std::span<const float> converted;
  std::span<const float> original;
};

Token token_of(const Outputs& example, std::int64_t token) {
  return {example.converted.subspan(token * example.features, example.features),
          example.original.subspan(token * example.features, example.features)};
}

bool all_finite(std::span<const float> values) {
  return std::ranges::all_of(values, [](float x) { return std::isfinite(x); });
}

bool counts(const Outputs& example, std::int64_t token) {
  return example.scored[token] && all_finite(token_of(example, token).original);
}

// Each label is a choice of its own, between its logit and 0. A softmax over the labels would miss
// a shift of them all.
double divergence_of_labels(const Token& token) {
  double sum = 0;
  for (std::size_t label = 0; label < token.original.size(); ++label) {
    sum += compare_logits(std::array{token.converted[label], 0.0F},
                          std::array{token.original[label], 0.0F})
               .divergence;
  }
  return sum;
}

// One feature of every token, with minus infinity at those that do not count.
std::vector<float> along_tokens(const Outputs& example, std::span<const float> values,
                                std::int64_t feature) {
  std::vector<float> column(example.tokens, -std::numeric_limits<float>::infinity());
  for (std::int64_t token = 0; token < example.tokens; ++token) {
    if (counts(example, token)) column[token] = values[token * example.features + feature];
  }
  return column;
}

std::vector<std::int64_t> flattened(const std::vector<Span>& spans) {
  std::vector<std::int64_t> numbers;
  for (const Span& span : spans) numbers.insert(numbers.end(), {span.first, span.last, span.type});
  return numbers;
}

template <class Item>
std::int64_t count_shared(const std::vector<Item>& ours, const std::vector<Item>& theirs) {
  return std::ranges::count_if(
      ours, [&](const Item& item) { return std::ranges::binary_search(theirs, item); });
}

}  // namespace

Comparison::Comparison(Kind kind, std::span<const std::string> class_names)
    : kind_(kind), tags_(class_names) {}

void Comparison::add(const Outputs& outputs, const dyt_executor* executor) {
  check_sizes(kind_, outputs, tags_);
  for (std::int64_t index = 0; index < outputs.examples; ++index) {
    const Outputs example = example_of(outputs, index);
    answers_.emplace_back();
    is_counted_.push_back(false);
    if (kind_ == Kind::embedding) {
      add_embedding(example);
      add_values(example);
    } else if (kind_ == Kind::score || kind_ == Kind::values) {
      add_values(example);
    } else if (kind_ == Kind::span) {
      add_span(example);
    } else {
      add_logits(example, example.original.size() < kLogitsForThreads ? nullptr : executor);
    }
  }
  // A batch may lack what another had, such as targets. Its examples do not count for that measure.
  for (auto& entry : totals_) entry.second.resize(answers_.size());
}

void Comparison::add_text(const Answers& words) {
  if (texts_ >= answers_.size()) throw std::invalid_argument("add an example before its text");
  answers_[texts_] = words;
  const auto longer = static_cast<double>(std::max(words.converted.size(), words.original.size()));
  const auto edits = static_cast<double>(edit_distance(words.converted, words.original));
  Totals& column = totals_[Measure::text_agreement];
  column.resize(answers_.size());
  column.amounts[texts_] = longer - edits;
  column.counts[texts_] = longer;
  ++texts_;
}

void Comparison::add_logits(const Outputs& example, const dyt_executor* executor) {
  std::vector<Distributions> rows(example.tokens);
  detail::parallel_for(executor, example.tokens, [&](std::int64_t token) {
    const auto [ours, theirs] = token_of(example, token);
    if (!example.scored[token]) return;
    rows[token] = compare_logits(ours, theirs);
    if (kind_ == Kind::labels) rows[token].divergence = divergence_of_labels({ours, theirs});
  });

  Answers& choices = choices_.emplace_back();
  double divergence = 0;
  double same = 0;
  double our_loss = 0;
  double their_loss = 0;
  double targets = 0;
  for (std::int64_t token = 0; token < example.tokens; ++token) {
    const Distributions& row = rows[token];
    if (!example.scored[token] || std::isnan(row.original.log_normaliser)) continue;
    overflowed_ |= !std::isfinite(row.divergence);
    divergence += row.divergence;
    same += row.converted.choice == row.original.choice ? 1 : 0;
    choices.converted.push_back(row.converted.choice);
    choices.original.push_back(row.original.choice);
    if (!example.targets.empty() && example.targets[token] >= 0) {
      const auto [ours, theirs] = token_of(example, token);
      our_loss += row.converted.log_normaliser - ours[example.targets[token]];
      their_loss += row.original.log_normaliser - theirs[example.targets[token]];
      ++targets;
    }
  }
  // Each example counts alike, however long it is.
  const auto tokens = static_cast<double>(choices.original.size());
  note(Measure::divergence, divergence / std::max(tokens, 1.0), std::min(tokens, 1.0));
  note(Measure::agreement, same / std::max(tokens, 1.0), std::min(tokens, 1.0));
  if (!example.targets.empty()) {
    note(Measure::loss, our_loss, targets);
    note(Measure::original_loss, their_loss, targets);
    note(Measure::loss_gap, our_loss - their_loss, targets);
  }

  if (kind_ == Kind::entities) {
    const std::vector<Span> ours = tags_.entities(choices.converted);
    const std::vector<Span> theirs = tags_.entities(choices.original);
    note_overlap(Measure::entity_f1, count_shared(ours, theirs), std::ssize(ours),
                 std::ssize(theirs));
    answers_.back() = {flattened(ours), flattened(theirs)};
  } else if (kind_ == Kind::labels) {
    add_labels(example);
  } else if (kind_ == Kind::classes || kind_ == Kind::distribution) {
    answers_.back() = choices;
  }
}

void Comparison::add_labels(const Outputs& example) {
  auto& [ours, theirs] = answers_.back();
  for (std::int64_t token = 0; token < example.tokens; ++token) {
    if (!counts(example, token)) continue;
    const std::int64_t first = token * example.features;
    for (std::int64_t label = first; label < first + example.features; ++label) {
      if (example.converted[label] > 0) ours.push_back(label);
      if (example.original[label] > 0) theirs.push_back(label);
    }
  }
  note_overlap(Measure::label_f1, count_shared(ours, theirs), std::ssize(ours), std::ssize(theirs));
}

void Comparison::add_span(const Outputs& example) {
  const auto columns = [&](std::span<const float> values) {
    return std::array{along_tokens(example, values, 0), along_tokens(example, values, 1)};
  };
  const auto [our_starts, our_ends] = columns(example.converted);
  const auto [their_starts, their_ends] = columns(example.original);
  const Distributions starts = compare_logits(our_starts, their_starts);
  const Distributions ends = compare_logits(our_ends, their_ends);
  const Span ours = likeliest_span(our_starts, our_ends, example.scored);
  const Span theirs = likeliest_span(their_starts, their_ends, example.scored);
  const std::int64_t shared = std::min(ours.last, theirs.last) - std::max(ours.first, theirs.first);
  const double f1 = 2.0 * static_cast<double>(std::max<std::int64_t>(shared + 1, 0)) /
                    static_cast<double>(ours.size() + theirs.size());
  const bool has_tokens = !std::isnan(starts.original.log_normaliser);
  note(Measure::span_f1, has_tokens ? f1 : 0, has_tokens ? 1 : 0);
  note(Measure::divergence, has_tokens ? (starts.divergence + ends.divergence) / 2 : 0,
       has_tokens ? 1 : 0);
  add_values(example);
  answers_.back() = {flattened({ours}), flattened({theirs})};
}

void Comparison::add_embedding(const Outputs& example) {
  for (std::int64_t token = 0; token < example.tokens; ++token) {
    const Measure measure = token == 0 ? Measure::cosine : Measure::class_token_cosine;
    if (!counts(example, token)) {
      note(measure, 0, 0);
      continue;
    }
    const auto [ours, theirs] = token_of(example, token);
    double product = 0;
    double our_square = 0;
    double their_square = 0;
    for (std::size_t i = 0; i < ours.size(); ++i) {
      product += double{ours[i]} * theirs[i];
      our_square += double{ours[i]} * ours[i];
      their_square += double{theirs[i]} * theirs[i];
    }
    const double sizes = std::sqrt(our_square * their_square);
    const double between_zeros = our_square == their_square ? 1 : 0;
    note(measure, sizes == 0 ? between_zeros : std::clamp(product / sizes, -1.0, 1.0));
  }
}

// The amounts are mean squares. `values` takes their roots, once the original's size is known.
void Comparison::add_values(const Outputs& example) {
  double errors = 0;
  double squares = 0;
  double tokens = 0;
  for (std::int64_t token = 0; token < example.tokens; ++token) {
    if (!counts(example, token)) continue;
    const auto [ours, theirs] = token_of(example, token);
    for (std::size_t i = 0; i < ours.size(); ++i) {
      const double error = double{ours[i]} - theirs[i];
      errors += error * error;
      squares += double{theirs[i]} * theirs[i];
    }
    ++tokens;
  }
  overflowed_ |= !std::isfinite(errors);
  original_squares_ += squares / std::max(tokens, 1.0);
  note(Measure::relative_error, errors / std::max(tokens, 1.0), std::min(tokens, 1.0));
  if (kind_ == Kind::score) {
    // One that does not count gets no weight, but a NaN could not be ranked.
    converted_scores_.push_back(tokens > 0 ? example.converted[0] : 0);
    original_scores_.push_back(tokens > 0 ? example.original[0] : 0);
  }
}

void Comparison::note(Measure measure, double amount, double count) {
  Totals& column = totals_[measure];
  column.resize(answers_.size());
  column.amounts.back() = amount;
  column.counts.back() = count;
  if (count > 0) is_counted_.back() = true;
}

void Comparison::note_overlap(Measure measure, std::int64_t shared, std::int64_t ours,
                              std::int64_t theirs) {
  note(measure, static_cast<double>(2 * shared), static_cast<double>(ours + theirs));
}

}  // namespace dyt::measures
