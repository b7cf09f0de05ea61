// Each norm's role, such as attention or final, from the graph's residual connections.
#pragma once

#include <cstdint>
#include <vector>

#include "dyt/recipe.hpp"
#include "graph/embeddings.hpp"
#include "graph/graph.hpp"

namespace dyt::graph {

// The role and the depth are those of the norm's first call.
struct NormRole {
  ModuleId module = 0;
  Role role = Role::unknown;
  std::int64_t depth = 0;     // how many residual branches have added to the stream before it
  bool reads_tokens = false;  // Its input depends on a group of embeddings.
};

struct Roles {
  std::vector<NormRole> norms;  // those that ran, in that order
  std::vector<EmbeddingGroup> embedding_groups;
  std::vector<NodeId> inline_norms;  // normalisations and inverse roots of activations
};

// Whether a norm with this role reads a residual stream.
constexpr bool lies_on_a_stream(Role role) {
  return role == Role::attention || role == Role::mixer || role == Role::feed_forward ||
         role == Role::post_norm;
}

Roles find_roles(const Graph& graph);

}  // namespace dyt::graph
