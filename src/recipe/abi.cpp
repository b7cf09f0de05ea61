#include <cinttypes>
#include <cmath>
#include <cstddef>
#include <iterator>

#include "common/arguments.hpp"
#include "common/error.hpp"
#include "recipe/rules.hpp"

namespace dyt::detail {
namespace {

double checked_rms(const char* name, double rms) {
  if (!std::isfinite(rms) || rms < 0) reject("%s must be finite and >= 0, got %g", name, rms);
  return rms;
}

Recipe checked(dyt_recipe recipe) {
  if (dyt_recipe_name(recipe) == nullptr) reject("recipe %" PRId32 " is unknown", recipe);
  return static_cast<Recipe>(recipe);
}

Stream checked(const dyt_stream* given) {
  const dyt_stream stream = sized("stream", given, offsetof(dyt_stream, follows_norms));
  if (stream.width <= 0) reject("width must be positive, got %" PRId64, stream.width);
  if (stream.depth < 0) reject("depth must be >= 0, got %" PRId64, stream.depth);
  return {stream.width,
          stream.depth,
          stream.reads_tokens != 0,
          checked_rms("embedding_rms", stream.embedding_rms),
          stream.follows_norms != 0,
          stream.zeroed_branches != 0};
}

Site checked(const dyt_site* given) {
  const dyt_site site = sized("site", given, offsetof(dyt_site, position));
  if (site.position < 0) reject("position must be >= 0, got %" PRId64, site.position);
  if (dyt_role_name(site.role) == nullptr) reject("role %" PRId32 " is unknown", site.role);
  return {static_cast<Role>(site.role), site.weight_is_fixed != 0,
          checked_rms("input_rms", site.input_rms), site.position};
}

}  // namespace
}  // namespace dyt::detail

using namespace dyt::detail;

dyt_status dyt_recipe_start(dyt_recipe recipe, const dyt_stream* stream, const dyt_site* site,
                            dyt_start* start) {
  return guarded([&] {
    sized("start", start);
    const dyt::Start values = recipe == DYT_RECIPE_AUTO
                                  ? automatic_start(checked(stream), checked(site))
                                  : named_start(checked(recipe), checked(stream), checked(site));
    start->alpha = values.alpha;
    start->weight = values.weight;
  });
}

dyt_status dyt_recipe_stream_scale(dyt_recipe recipe, const dyt_stream* stream, double* scale) {
  return guarded([&] {
    if (scale == nullptr) reject("scale is NULL");
    *scale = recipe == DYT_RECIPE_AUTO ? automatic_scale(checked(stream))
                                       : named_scale(checked(recipe), checked(stream));
  });
}

dyt_status dyt_recipe_alpha_step(const dyt_stream* stream, const dyt_site* site, double* share) {
  return guarded([&] {
    if (share == nullptr) reject("share is NULL");
    *share = automatic_alpha_step(checked(stream), checked(site).role);
  });
}

dyt_status dyt_recipe_choose(const dyt_stream* stream, dyt_recipe* recipe, const char** reason) {
  return guarded([&] {
    const dyt::Choice choice = automatic_choice(checked(stream));
    if (recipe != nullptr) *recipe = static_cast<dyt_recipe>(choice.recipe);
    if (reason != nullptr) *reason = choice.reason.data();  // a literal, so it ends in a zero
  });
}

const char* dyt_recipe_name(dyt_recipe recipe) {
  static constexpr const char* names[] = {"auto", "vision", "llm", "llm-low-attention"};
  return recipe >= 0 && recipe < std::ssize(names) ? names[recipe] : nullptr;
}

const char* dyt_role_name(dyt_role role) {
  static constexpr const char* names[] = {
      "unknown",   "attention",  "feed_forward",  "final", "mixer",     "post_norm",
      "embedding", "transition", "branch_output", "inner", "query_key", "stem"};
  return role >= 0 && role < std::ssize(names) ? names[role] : nullptr;
}
