// Residual streams: the sums that a model's norms read, with the linear layers on both sides.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "graph/graph.hpp"

namespace dyt::graph {

// A linear layer whose weight is a whole parameter that nothing else uses.
struct Linear {
  ParameterId weight = 0;
  bool is_transposed = false;       // stored as inputs x outputs
  std::optional<ParameterId> bias;  // If it has none, it can be given one.
  std::int64_t inputs = 0;
  std::int64_t outputs = 0;
};

// A layer that is given factor * (a norm's output).
struct Reader {
  Linear linear;
  double factor = 1;
};

// Its neurons are activation(first(y)), times up(y) if it is gated, for the output y of `norm`.
// Only its writer reads them, so it can be given more.
struct FeedForward {
  Linear first;
  std::optional<Linear> up;
  ModuleId norm = 0;
};

// A layer that adds factor * gains * (its output) to a stream.
struct Writer {
  Linear linear;
  double factor = 1;
  std::optional<ParameterId> gains;  // one for each channel, as in LayerScale
  bool is_swapped = false;           // Its batch and sequence axes change places on the way.
  std::optional<FeedForward> block;
};

// A lookup table whose rows, times `factor`, start a stream.
struct Table {
  ParameterId weight = 0;  // rows x channels
  std::int64_t rows = 0;
  double factor = 1;
  bool is_shared = false;  // tied to another parameter, or used twice
};

struct StreamNorm {
  ModuleId module = 0;
  std::vector<Reader> readers;  // Empty for the stream's last norm, which anything may read.
};

// The stream at one depth: the layers that wrote since the last stage, and the norms that read.
struct Stage {
  std::vector<Writer> writers;    // none in the first stage
  std::vector<StreamNorm> norms;  // several where blocks run side by side, as in GPT-NeoX
};

// A stage's norms read the sum of its writers and the shortcut. In a pre-norm stream the shortcut
// is what the stage before read. In a post-norm stream it is what that stage's one norm gave.
struct Stream {
  bool is_post_norm = false;
  std::int64_t width = 0;
  std::vector<Stage> stages;  // two at least
  std::vector<Table> tables;  // if the first stage reads their sum and nothing else
  // Of a pre-norm stream: the innermost module whose first argument is what the first stage reads,
  // and inside which lies all that reads it. With none, that tensor is not an input of the model.
  std::optional<ModuleId> entrance;
};

// A norm on no stream. The reason names the operation that stands in the way.
struct LoneNorm {
  ModuleId module = 0;
  std::string reason;
};

struct Streams {
  std::vector<Stream> streams;  // in the order in which they start
  std::vector<LoneNorm> others;
};

// Each of `norms` comes back on one stream, or among the others. A stream has only those, each of
// which runs once and normalises the last axis alone.
Streams find_streams(const Graph& graph, std::span<const ModuleId> norms);

}  // namespace dyt::graph
