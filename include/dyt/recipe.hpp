// Starting values for training from scratch. Every call is thread-safe, and throws
// std::invalid_argument for the errors that recipe.h lists.
#pragma once

#include <cstdint>
#include <string_view>

#include "dyt/base.hpp"
#include "dyt/recipe.h"

namespace dyt {

enum class Recipe : dyt_recipe {
  automatic = DYT_RECIPE_AUTO,
  vision = DYT_RECIPE_VISION,
  llm = DYT_RECIPE_LLM,
  llm_low_attention = DYT_RECIPE_LLM_LOW_ATTENTION,
};

enum class Role : dyt_role {
  unknown = DYT_ROLE_UNKNOWN,
  attention = DYT_ROLE_ATTENTION,
  feed_forward = DYT_ROLE_FEED_FORWARD,
  final = DYT_ROLE_FINAL,
  mixer = DYT_ROLE_MIXER,
  post_norm = DYT_ROLE_POST_NORM,
  embedding = DYT_ROLE_EMBEDDING,
  transition = DYT_ROLE_TRANSITION,
  branch_output = DYT_ROLE_BRANCH_OUTPUT,
  inner = DYT_ROLE_INNER,
  query_key = DYT_ROLE_QUERY_KEY,
  stem = DYT_ROLE_STEM,
};

// One stack of residual blocks. 0 means unknown.
struct Stream {
  std::int64_t width = 0;
  std::int64_t depth = 0;
  bool reads_tokens = false;
  double embedding_rms = 0;
  bool follows_norms = false;
  bool zeroed_branches = false;
};

// One layer of a stream.
struct Site {
  Role role = Role::unknown;
  bool weight_is_fixed = false;
  double input_rms = 0;
  std::int64_t position = 0;
};

struct Start {
  double alpha = 0;
  double weight = 0;
};

struct Choice {
  Recipe recipe = Recipe::automatic;
  std::string_view reason;
};

namespace detail {

inline dyt_stream view(const Stream& stream) {
  return {sizeof(dyt_stream),
          stream.width,
          stream.depth,
          stream.reads_tokens ? 1 : 0,
          stream.embedding_rms,
          stream.follows_norms ? 1 : 0,
          stream.zeroed_branches ? 1 : 0};
}

inline dyt_site view(const Site& site) {
  return {sizeof(dyt_site), static_cast<dyt_role>(site.role), site.weight_is_fixed ? 1 : 0,
          site.input_rms, site.position};
}

}  // namespace detail

[[nodiscard]] inline Start starting_values(Recipe recipe, const Stream& stream, const Site& site) {
  const dyt_stream c_stream = detail::view(stream);
  const dyt_site c_site = detail::view(site);
  dyt_start start{sizeof(dyt_start), 0, 0};
  check(dyt_recipe_start(static_cast<dyt_recipe>(recipe), &c_stream, &c_site, &start));
  return {start.alpha, start.weight};
}

[[nodiscard]] inline double init_alpha(Role role, std::int64_t width, Recipe recipe = Recipe::llm) {
  return starting_values(recipe, {.width = width, .reads_tokens = true}, {.role = role}).alpha;
}

[[nodiscard]] inline double stream_scale(Recipe recipe, const Stream& stream) {
  const dyt_stream c_stream = detail::view(stream);
  double scale = 0;
  check(dyt_recipe_stream_scale(static_cast<dyt_recipe>(recipe), &c_stream, &scale));
  return scale;
}

[[nodiscard]] inline double alpha_step(const Stream& stream, const Site& site) {
  const dyt_site c_site = detail::view(site);
  const dyt_stream c_stream = detail::view(stream);
  double share = 0;
  check(dyt_recipe_alpha_step(&c_stream, &c_site, &share));
  return share;
}

[[nodiscard]] inline Choice choose_recipe(const Stream& stream) {
  const dyt_stream c_stream = detail::view(stream);
  dyt_recipe recipe = DYT_RECIPE_AUTO;
  const char* reason = "";
  check(dyt_recipe_choose(&c_stream, &recipe, &reason));
  return {static_cast<Recipe>(recipe), reason};
}

}  // namespace dyt
