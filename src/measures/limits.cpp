#include "measures/limits.hpp"

#include <stdexcept>

namespace dyt::measures {
namespace {

using enum Measure;

// A confident classifier that changes its mind diverges by up to 10 nats, and has not run away.
constexpr double kPastAnyChoice = 20;
// Where a task has a measure of its own, this only catches what that one cannot see.
constexpr Limits kBackstop{divergence, 0.3, 1, kNoLimit, kPastAnyChoice};

constexpr std::array kNextToken{Limits{divergence, 0.1, 0.3, 0.6, 2}};
constexpr std::array kDistribution{Limits{divergence, 0.1, 0.3, 2, kPastAnyChoice}};
// A classifier that always says "maybe" diverges little. One that always gives the commonest
// answer agrees often. Kappa is 0 for both.
constexpr std::array kClasses{Limits{divergence, 0.1, 0.3, 0.6, kPastAnyChoice},
                              Limits{agreement, 0.03, 0.15}, Limits{kappa, 0.05, 0.2}};
constexpr std::array kLabels{Limits{label_f1, 0.05, 0.15}, kBackstop};
constexpr std::array kEntities{Limits{entity_f1, 0.05, 0.15}, kBackstop};
constexpr std::array kSpan{Limits{span_f1, 0.05, 0.15}, kBackstop};
// Scores that keep their order but not their size would upset a threshold.
constexpr std::array kScore{Limits{rank_correlation, 0.02, 0.1},
                            Limits{relative_error, 0.2, kNoLimit, kNoLimit, 10}};
// A cosine does not see that an output has all but vanished, or doubled.
constexpr std::array kEmbedding{Limits{cosine, 0.01, 0.05, 0.1, 0.5},
                                Limits{class_token_cosine, 0.01, 0.05, 0.1, 0.5},
                                Limits{relative_error, 0.2, 0.9}};
// A text can be put in other words, and a transcript cannot.
constexpr std::array kText{Limits{text_agreement, 0.1, 0.3}, kBackstop};
constexpr std::array kTranscript{Limits{text_agreement, 0.03, 0.1}, kBackstop};
constexpr std::array kValues{Limits{relative_error, 0.05, 0.2, 0.4, 2}};

}  // namespace

std::span<const Limits> limits_of(Kind kind) {
  switch (kind) {
    case Kind::next_token:
      return kNextToken;
    case Kind::distribution:
      return kDistribution;
    case Kind::classes:
      return kClasses;
    case Kind::labels:
      return kLabels;
    case Kind::entities:
      return kEntities;
    case Kind::span:
      return kSpan;
    case Kind::score:
      return kScore;
    case Kind::embedding:
      return kEmbedding;
    case Kind::text:
      return kText;
    case Kind::transcript:
      return kTranscript;
    case Kind::values:
      return kValues;
  }
  throw std::invalid_argument("unknown kind of task");
}

}  // namespace dyt::measures
