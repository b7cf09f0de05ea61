// The lookups from which a stream of tokens starts.
#pragma once

#include <optional>
#include <vector>

#include "graph/graph.hpp"

namespace dyt::graph {

// A parameter with a row for each position, which is added to embeddings without a lookup.
struct AddedPositions {
  ParameterId parameter = 0;
  std::vector<ModuleId> running;  // while it was added
};

struct Embedding {
  NodeId node = 0;
  std::optional<ModuleId> module;  // the embedding layer that returns it as it is, or scaled
  bool looks_up_tokens = false;    // a sequence of indices that came from outside
  bool is_rescaled = false;        // The model multiplies it by a constant above 1.
  std::vector<AddedPositions> positions;
};

// The embeddings that are summed into one residual stream. One at least looks up tokens.
struct EmbeddingGroup {
  std::vector<Embedding> embeddings;
  // The norms that they reach through no attention: an encoder's stream ends where its decoder
  // attends to it.
  std::vector<ModuleId> norms;
};

class Outline;
struct Residuals;

std::vector<EmbeddingGroup> find_embedding_groups(const Outline& outline,
                                                  const Residuals& residuals);

}  // namespace dyt::graph
