// Finds the layout of the padding at each call of each norm, by changing what is under the masks.
//
// A fit must leave padding out, but a norm's input need not have the shape of any mask: a model may
// transpose its tokens, flatten them, or add some of its own. So a batch is run twice, with
// different values at the padded positions. The rows of a norm's input that changed are padding.
#pragma once

#include <map>
#include <set>

#include "padding/masks.hpp"

namespace dyt::padding {

// A norm, and how often it has run before in this forward pass.
using Call = std::pair<Index, Index>;

// Rows are compared by their channels, averaged down to this many.
inline constexpr Index kSketchWidth = 16;

struct Sketch {
  Call call;
  Shape shape;
  std::vector<float> rows;
};

using Sketches = std::vector<Sketch>;  // in the order of the calls

// What a front end implements: the passes of one batch. Nothing means that the model refused.
class Trials {
 public:
  virtual ~Trials() = default;

  [[nodiscard]] virtual const Masks& masks() const = 0;
  // The relative change that rounding can explain.
  [[nodiscard]] virtual double rounding() const = 0;

  virtual Sketches as_given() = 0;
  // `is_sequence_first` says how a square mask lies over the inputs.
  virtual std::optional<Sketches> with_other_padding(bool is_sequence_first) = 0;
  // Only every other padded position of a square mask is changed.
  virtual std::optional<Sketches> with_some_other_padding(bool is_sequence_first) = 0;
  // The last batch that `with_other_padding` ran, or else the given one, with masks that hide
  // nothing.
  virtual Sketches without_masks() = 0;
  // With other values in all of the decoder's input.
  virtual std::optional<Sketches> with_other_target() = 0;
  // With noise on these tokens of the norms' outputs.
  virtual Sketches disturbed(const std::map<Call, Flags>& tokens) = 0;
};

// The layouts that fit a call: none if it has no padding, and nothing if no layout explains it.
using Match = std::optional<std::vector<Layout>>;

class Measurement {
 public:
  explicit Measurement(Trials& trials);

  [[nodiscard]] const Sketches& calls() const { return before_; }
  // For each of `calls`.
  [[nodiscard]] std::vector<Match> matches();
  // Tokens that a model appends may be a picture's, or Longformer's own padding.
  [[nodiscard]] std::optional<bool> added_tokens_matter(const std::vector<Match>& matches);
  // For where no layout fits, as when a router gathers tokens for an expert.
  [[nodiscard]] std::optional<Flags> unchanged(const Call& call, const Shape& shape) const;

 private:
  using Changes = std::vector<double>;  // from 0 to 1, for each token

  [[nodiscard]] Changes changes(const Sketch& before, const Sketches& after,
                                bool may_move = false) const;
  [[nodiscard]] bool is_sequence_first();
  [[nodiscard]] std::set<Call> calls_of_decoder();
  [[nodiscard]] double most_padding() const;

  Trials& trials_;
  const Masks& masks_;
  Sketches before_, after_;
};

}  // namespace dyt::padding
