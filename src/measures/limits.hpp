// The measures of how close a converted model is to its original, and the limits that each kind of
// task sets on them. docs/guides/read-the-verdict.md explains them to users.
#pragma once

#include <array>
#include <limits>
#include <span>
#include <string_view>

namespace dyt::measures {

// What a model's users read from its output.
enum class Kind {
  next_token,    // a language model's distribution at each token of a text
  distribution,  // a distribution at a few tokens, such as the masked ones
  classes,       // the top class, of an example or of each word
  labels,        // each class whose logit is positive
  entities,
  span,   // an answer within a passage
  score,  // one number, by which examples are ranked
  embedding,
  text,  // that the model writes
  transcript,
  values,  // anything else
};

enum class Measure {
  divergence,
  agreement,
  kappa,
  label_f1,
  entity_f1,
  span_f1,
  rank_correlation,
  cosine,
  class_token_cosine,
  text_agreement,
  relative_error,
  loss,
  original_loss,
  loss_gap,
};

// How a measure's values lie, which decides its interval.
enum class Scale {
  error,       // 0 at best, with no bound and a heavy tail
  similarity,  // 1 at best, with a heavy tail
  share,       // 1 at best, and 0 at worst
  plain,       // no value is the best
};

struct About {
  std::string_view name;
  std::string_view title;
  Scale scale;
  // Whether it means nothing on examples to which the original always gives the same answer.
  bool needs_variety = false;
};

// In the order of Measure.
inline constexpr std::array kMeasures{
    About{"divergence", "KL divergence in nats", Scale::error},
    About{"agreement", "share of same top choices", Scale::share},
    About{"kappa", "kappa of the top choices", Scale::share, true},
    About{"label_f1", "F1 of the labels", Scale::share, true},
    About{"entity_f1", "F1 of the entities", Scale::share, true},
    About{"span_f1", "F1 of the answers", Scale::share, true},
    About{"rank_correlation", "rank correlation", Scale::share, true},
    About{"cosine", "cosine to the original", Scale::similarity},
    About{"class_token_cosine", "cosine of the class token", Scale::similarity},
    About{"text_agreement", "share of same words written", Scale::share, true},
    About{"relative_error", "relative error", Scale::error},
    About{"loss", "loss in nats", Scale::plain},
    About{"original_loss", "the original's loss", Scale::plain},
    About{"loss_gap", "loss above the original's", Scale::plain},
};

constexpr const About& about(Measure measure) {
  return kMeasures.at(static_cast<std::size_t>(measure));
}

// Turns a value into its distance from the best value, and a distance back into a value.
constexpr double distance(Measure measure, double value) {
  const Scale scale = about(measure).scale;
  return scale == Scale::similarity || scale == Scale::share ? 1 - value : value;
}

inline constexpr double kNoLimit = std::numeric_limits<double>::infinity();

// All are distances from the best value.
struct Limits {
  Measure measure;
  double close;
  double fair;
  double outlier = kNoLimit;  // One example past this, and the model is not close.
  double runaway = kNoLimit;  // One ordinary input past this, and it is poor.
};

// Of every measure that decides. The task's own comes first.
std::span<const Limits> limits_of(Kind kind);

}  // namespace dyt::measures
