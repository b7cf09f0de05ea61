// Refits the linear layers on both sides of a norm, so that the converted model stays on the
// original's course. Both methods use these steps.
#pragma once

#include <span>
#include <vector>

#include "convert/regression.hpp"

namespace dyt::converter {

// How much each token's error counts. Most patches or frames hardly matter: Whisper pads a word to
// 30 seconds, so a fit that counts all frames alike learns the silence.
Vector importance(Passes& passes, const Stop& stop);

// The same for a stream's values, of which only the share of a token's sigma matters.
Vector without_massive_tokens(Vector weights, const Vector& sigmas);

// A few attention sinks can hold most of all importance. They are much alike and easily fitted, and
// at that weight they would leave the other tokens' offsets loose.
void limit_weights_of_sinks(Vector& weights, const Vector& sigmas);

// The layers that write one stage of a stream, as one map of their inputs side by side.
class Writers {
 public:
  // `added` has the values of any neurons that the stage's feed-forward block is to gain.
  Writers(Work& work, Passes& passes, const Stop& stop, const graph::Stage& stage,
          std::span<const Matrix> added);

  [[nodiscard]] const Matrix& inputs() const { return inputs_; }

  // Before they have written: from now on they write encode * (what they did).
  void change_basis(const Matrix& encode);
  // Likewise, less its mean over the channels.
  void centre();

  // Likewise, for the widening writer's block, which was given `input`. See large_neurons.hpp.
  bool shrink_large_neurons(const Matrix& input);

  void write_to(const Matrix& stream) const;
  // Changes the map, and the stream to match.
  void add(const Affine& change, const Matrix& stream);
  // The same for a change with one output, which goes to every channel.
  void add_to_all_channels(const Affine& change, const Matrix& stream);

  // Puts the map back into the layers.
  void store();

 private:
  Work& work_;
  const graph::Stage& stage_;
  Index added_ = 0;
  Matrix inputs_;
  Affine map_;
};

// The one of a stage's writers that can gain neurons, or null.
const graph::Writer* widening_writer(const graph::Stage& stage);

// Improves `estimate`, a map from a DyT's output y to what its norm gave in the original, which
// removes the curve's systematic bend. `wanted` is used up.
void refit_estimate(Work& work, const Stop& stop, Affine& estimate, const Matrix& y,
                    const Matrix& wanted, Vector weights);

// Has each reader apply `estimate` to its input first.
void rewrite_readers(Work& work, const graph::StreamNorm& norm, const Affine& estimate);

}  // namespace dyt::converter
