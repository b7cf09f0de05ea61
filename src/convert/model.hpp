// What a front end implements, so that `convert` can read a model, run it and rewrite it.
//
// The model is never run as converted. The original runs, and at each norm the converter says what
// the layers after it should be given. So nothing changes until the front end applies the results,
// and a conversion that throws leaves nothing to undo.
//
// Activations are matrices with a row for each token that is not padding, batch after batch.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "convert/matrix.hpp"
#include "graph/streams.hpp"

namespace dyt::converter {

using graph::ModuleId;
using graph::ParameterId;

// A LayerNorm or RMSNorm of the original.
struct Norm {
  ModuleId module = 0;
  bool is_centred = true;
  double eps = 0;
  Vector weight;  // ones if it has none
  Vector bias;    // zeros if it has none
  bool is_kept = false;
  bool needs_stream = false;  // Its role is on a residual stream, so the carrier must reach it.
};

// weight * squash(alpha * x + shift) + bias
struct Dyt {
  float alpha = 0;
  float shift = 0;
  Vector weight;
  Vector bias;
};

// Where the forward passes wait: in front of a call of a norm.
struct Stop {
  ModuleId norm = 0;
  bool is_last_call = true;  // No pass will come to this norm again.
  Index rows = 0;
  Index first_rows = 0;  // how many of those are the first batch's
  Index examples = 0;    // to which they belong
};

// Two forward passes for each batch. The original's run undisturbed, and only as far as they are
// asked for. The converted ones take their norms' outputs from `set_layer` and `set_output`.
class Passes {
 public:
  virtual ~Passes() = default;

  // Runs the converted passes to their next norm. Nothing once they have all ended.
  virtual std::optional<Stop> advance() = 0;

  // Each of these fills `rows`, at the present stop.
  virtual void input(const Matrix& rows) = 0;
  // The same tokens in the original. If `rows` has only `first_rows`, the other batches stay put.
  virtual void original_input(const Matrix& rows) = 0;
  // What a writer was given since the last stage, or the one column of a table's indices.
  virtual void operand(ParameterId weight, bool is_swapped, const Matrix& rows) = 0;

  // For each token, the squared size of the gradient that noise on the model's output sends to this
  // norm. Empty if the front end cannot tell.
  virtual Vector sensitivities() = 0;

  // From now on the converted passes use this layer for that norm.
  virtual void set_layer(ModuleId norm, const Dyt& layer) = 0;
  // The norm's output at the present stop.
  virtual void set_output(const Matrix& rows) = 0;
};

enum class Batches : std::uint8_t {
  all,
  few,  // a few thousand tokens, with each kind of input
};

class Model {
 public:
  virtual ~Model() = default;

  [[nodiscard]] virtual const graph::Graph& graph() const = 0;
  [[nodiscard]] virtual const std::vector<Norm>& norms() const = 0;

  // The passes keep the operands of these streams' writers and tables. They may skip the writers'
  // products, as the converter works those streams out by itself. One set runs at a time.
  virtual std::unique_ptr<Passes> start(Batches batches,
                                        const std::vector<graph::Stream>& streams) = 0;

  // The original's values. A vector is one row.
  virtual void read(ParameterId parameter, const Matrix& values) = 0;
  // The converted model's, which do not reach `read` or the passes.
  virtual void write(ParameterId parameter, const Matrix& values) = 0;
  // Likewise. The layer may have more neurons than it had, and a bias where it had none.
  virtual void write(const graph::Linear& layer, const Affine& values) = 0;

  // A front end that can resume stores each regression's result, and gives it back by its number
  // in the next run on the same inputs. `recall` says whether it had one of this shape.
  virtual void remember(Index /*number*/, const Matrix& /*result*/) {}
  virtual bool recall(Index /*number*/, const Matrix& /*result*/) { return false; }
};

}  // namespace dyt::converter
