// Takes the norms out of a trained model, with no gradient step. docs/reference/converter.md has
// the method.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <stdexcept>
#include <vector>

#include "convert/algebra.hpp"
#include "convert/model.hpp"
#include "dyt/base.hpp"

namespace dyt::converter {

enum class Method : std::uint8_t {
  curve,    // an ordinary model, in the original's basis
  carrier,  // Each residual stream carries its tokens' scales.
};

struct Options {
  Method method = Method::curve;
  Squash squash = Squash::tanh;                   // The carrier needs tanh.
  std::optional<dyt_dtype> dtype = std::nullopt;  // the one to tune for; none suits them all
  // For curves. Without it no linear layer changes, which takes any model.
  bool uses_streams = true;
  // For a norm on no stream: least squares, in place of matching each channel's variance. It is
  // better where most tokens are alike, and makes a stack of such layers fade elsewhere.
  bool shrinks = false;
  // For curves on integer hardware: each stream gets a basis in which all channels are of one size.
  bool evens_channels = false;
  // With `evens_channels`, whether a post-norm stream's layers are refitted, and not only rescaled.
  bool refits = true;
  std::function<void(Index)> progress = nullptr;  // given the number of norms fitted so far
};

// The DyT whose slope at the offset k is gain * alpha / cosh(alpha * k + shift)^2.
struct Slope {
  float alpha = 0;
  float gain = 0;
  float shift = 0;
};

// What the front end adds to the model for one stream with a carried scale.
struct CarriedStream {
  graph::Stream stream;
  bool is_centred = true;  // This and eps are its first norm's.
  double eps = 0;
  // The entrance gives the stream encode * x + offset, with the offset at which the slope of
  // `entrance` is 1 / sigma. A post-norm stream has no `encode`, and leaves x as it is.
  Matrix encode;
  Slope entrance;
  // For each of the stream's tables, one number a row. Those of a token add up to its sigma^2.
  std::vector<Vector> squares;
  // A kept norm is given decode * (the stream), and sets the offset afresh for its Slope.
  Matrix decode;
  std::map<ModuleId, Slope> kept;
  // Takes the last DyT's output to what its norm gave. None if that norm is kept.
  std::optional<Affine> exit;
  // Of a post-norm stream: the factor by which each channel was multiplied, for each stage.
  Matrix channel_scales;
};

// What the front end adds for one stream of `Options::evens_channels`. For a post-norm one,
// nothing.
struct EvenStream {
  graph::Stream stream;
  Matrix encode;               // The entrance gives the stream encode * x.
  std::optional<Affine> exit;  // takes the last DyT's output to what its norm gave
};

// Besides these, the front end has been given new parameters through `Model::write`.
struct Conversion {
  std::map<ModuleId, Dyt> layers;  // A norm that no batch reaches has none.
  std::vector<CarriedStream> carried;
  std::vector<EvenStream> evened;
  std::vector<graph::Stream> streams;  // all whose linear layers were rewritten
};

// The method does not apply to this model. The message names the operation or the norm.
class Unsuitable : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The streams that `convert` would rewrite, from the graph alone. Throws Unsuitable.
std::vector<graph::Stream> plan(const graph::Graph& graph, const std::vector<Norm>& norms,
                                const Options& options);

// Whether a stream with a carried scale is refitted from its first block on. One like GPT-2's, from
// tables and with no gates, is refitted only once it has left the original's course.
bool is_likely_to_drift(const graph::Stream& stream);

// Throws Unsuitable, std::invalid_argument for activations that are not finite, and whatever the
// front end throws.
Conversion convert(Model& model, Algebra& algebra, const Options& options);

}  // namespace dyt::converter
