// The named recipes. `vision` and `llm` are those of Zhu et al., "Transformers without
// Normalization" (arXiv 2503.10622).
#include <algorithm>
#include <array>
#include <cmath>

#include "recipe/rules.hpp"

namespace dyt::detail {
namespace {

constexpr double default_alpha = 0.5;
constexpr std::int64_t narrowest_published = 1024;

struct Alphas {
  double attention;
  double feed_forward;
  double final;
};

struct Published {
  double width;
  double attention;
  double others;
};

constexpr std::array<Published, 5> published{{
    {narrowest_published, 1.0, 1.0},
    {2048, 1.0, 0.5},
    {4096, 0.8, 0.2},
    {5120, 0.6, 0.15},
    {8192, 0.2, 0.05},
}};

// Linear in the logarithm of the width between two rows; as 1 / width past the last.
Alphas llm(double width) {
  const Published* low = published.data();
  for (const Published& row : published) {
    if (row.width <= width) low = &row;
  }
  if (low == &published.back()) {
    const double shrink = low->width / width;
    return {low->attention * shrink, low->others * shrink, low->others * shrink};
  }
  const Published* high = low + 1;
  const double way = std::log(width / low->width) / std::log(high->width / low->width);
  const double others = std::lerp(low->others, high->others, way);
  return {std::lerp(low->attention, high->attention, way), others, others};
}

// Given at width 4096 alone. The scaled embeddings grow as sqrt(width), so alpha falls as that.
Alphas llm_low_attention(double width) {
  const double shrink = std::sqrt(4096 / width);
  return {0.2 * shrink, 1.0 * shrink, 0.2 * shrink};
}

}  // namespace

Start named_start(Recipe recipe, const Stream& stream, const Site& site) {
  if (recipe == Recipe::vision) {
    // ConvNeXt's few norms on the stream were trained as they are; a post-norm stack has dozens.
    return site.role == Role::post_norm ? unit_slope(default_alpha, site) : Start{default_alpha, 1};
  }
  if (carries_stream(site.role)) return unit_slope(default_alpha, site);
  const auto width = static_cast<double>(std::max(stream.width, narrowest_published));
  const Alphas alphas = recipe == Recipe::llm ? llm(width) : llm_low_attention(width);
  switch (site.role) {
    case Role::attention:
    case Role::mixer:
      return {alphas.attention, 1};
    case Role::feed_forward:
      return {alphas.feed_forward, 1};
    case Role::final:
      return {alphas.final, 1};
    default:
      return {default_alpha, 1};
  }
}

double named_scale(Recipe recipe, const Stream& stream) {
  const bool is_scaled = recipe != Recipe::vision && stream.reads_tokens;
  return is_scaled ? std::sqrt(static_cast<double>(stream.width)) : 1;
}

}  // namespace dyt::detail
