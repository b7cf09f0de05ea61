#include "dyt/recipe.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <limits>
#include <random>
#include <string>
#include <utility>

namespace {

using dyt::init_alpha;
using dyt::Recipe;
using dyt::Role;

constexpr Recipe every_recipe[] = {Recipe::automatic, Recipe::vision, Recipe::llm,
                                   Recipe::llm_low_attention};

TEST(Recipe, LlmGivesThePublishedValues) {
  const struct {
    int width;
    double attention, others;
  } table[] = {
      {1024, 1, 1}, {2048, 1, 0.5}, {4096, 0.8, 0.2}, {5120, 0.6, 0.15}, {8192, 0.2, 0.05}};
  for (const auto& row : table) {
    EXPECT_EQ(init_alpha(Role::attention, row.width), row.attention);
    EXPECT_EQ(init_alpha(Role::feed_forward, row.width), row.others);
    EXPECT_EQ(init_alpha(Role::final, row.width), row.others);
    const dyt::Stream stream{.width = row.width, .reads_tokens = true, .embedding_rms = 0.02};
    EXPECT_EQ(dyt::stream_scale(Recipe::llm, stream), std::sqrt(row.width));
    EXPECT_EQ(dyt::starting_values(Recipe::llm, stream, {.role = Role::final}).weight, 1);
  }
}

TEST(Recipe, LlmIsLinearInTheLogarithmOfTheWidthAndFallsPastTheTable) {
  EXPECT_NEAR(init_alpha(Role::attention, 2896), 0.9, 1e-4);  // halfway from 2048 to 4096
  EXPECT_NEAR(init_alpha(Role::final, 2896), 0.35, 1e-4);
  EXPECT_EQ(init_alpha(Role::attention, 64), 1);
  EXPECT_EQ(init_alpha(Role::attention, 16384), 0.1);
}

TEST(Recipe, LowAttentionHasItsGivenValuesAtWidth4096) {
  EXPECT_EQ(init_alpha(Role::attention, 4096, Recipe::llm_low_attention), 0.2);
  EXPECT_EQ(init_alpha(Role::feed_forward, 4096, Recipe::llm_low_attention), 1.0);
  EXPECT_EQ(init_alpha(Role::final, 4096, Recipe::llm_low_attention), 0.2);
  EXPECT_EQ(init_alpha(Role::feed_forward, 16384, Recipe::llm_low_attention), 0.5);
}

TEST(Recipe, AlphaIsPositiveAndNeverRisesWithWidth) {
  for (const Recipe recipe : {Recipe::vision, Recipe::llm, Recipe::llm_low_attention}) {
    for (dyt_role role = 0; dyt_role_name(role) != nullptr; ++role) {
      double previous = 2;
      for (std::int64_t width = 1; width < std::int64_t{1} << 61; width += width / 8 + 1) {
        const double alpha = init_alpha(static_cast<Role>(role), width, recipe);
        ASSERT_TRUE(alpha > 0 && alpha <= previous) << dyt_role_name(role) << " at " << width;
        previous = alpha;
      }
    }
  }
}

TEST(Recipe, VisionIsOneHalfEverywhereWithNoScale) {
  for (dyt_role role = 0; dyt_role_name(role) != nullptr; ++role) {
    EXPECT_EQ(init_alpha(static_cast<Role>(role), 768, Recipe::vision), 0.5);
  }
  EXPECT_EQ(dyt::stream_scale(Recipe::vision, {.width = 768, .reads_tokens = true}), 1);
}

TEST(Recipe, APostNormHasSlopeOneInEveryRecipe) {
  for (const Recipe recipe : every_recipe) {
    for (const bool is_fixed : {false, true}) {
      for (const int width : {64, 8192}) {
        const dyt::Start start = dyt::starting_values(
            recipe, {.width = width, .reads_tokens = true}, {Role::post_norm, is_fixed, 1});
        EXPECT_DOUBLE_EQ(start.alpha * start.weight, 1);
        EXPECT_TRUE(!is_fixed || start.weight == 1);
      }
    }
  }
}

TEST(Recipe, AutoGivesANarrowLanguageModelHeadroomAndSaysSo) {
  const dyt::Stream narrow{.width = 128, .reads_tokens = true, .embedding_rms = 0.04};
  const dyt::Start start = dyt::starting_values(Recipe::automatic, narrow, {.role = Role::final});
  EXPECT_EQ(start.alpha, 0.1);
  EXPECT_EQ(start.weight, 12);
  EXPECT_EQ(dyt::starting_values(Recipe::automatic, narrow, {.role = Role::attention}).weight, 10);
  EXPECT_EQ(dyt::stream_scale(Recipe::automatic, narrow), 25);
  EXPECT_EQ(dyt::choose_recipe(narrow).recipe, Recipe::llm);
  EXPECT_NE(dyt::choose_recipe(narrow).reason.find("collapse"), std::string::npos);
  EXPECT_EQ(dyt::choose_recipe({.width = 128}).recipe, Recipe::vision);
}

TEST(Recipe, AutoHasNoStepAtAnyWidth) {
  for (const bool reads_tokens : {false, true}) {
    for (dyt_role role = 0; dyt_role_name(role) != nullptr; ++role) {
      for (const double rms : {0.0, 3.0}) {
        const dyt::Site site{static_cast<Role>(role), false, rms, 12};
        for (std::int64_t width = 32; width < 16384; width += 8) {
          const dyt::Stream stream{width, 24, reads_tokens}, next{width + 1, 24, reads_tokens};
          const dyt::Start here = dyt::starting_values(Recipe::automatic, stream, site);
          const dyt::Start below =
              dyt::starting_values(Recipe::automatic, {width - 1, 24, reads_tokens}, site);
          ASSERT_NEAR(here.alpha / below.alpha, 1, 0.02) << width;
          ASSERT_NEAR(here.weight / below.weight, 1, 0.02) << width;
          ASSERT_NEAR(dyt::stream_scale(Recipe::automatic, stream),
                      dyt::stream_scale(Recipe::automatic, next), 0.1);
        }
      }
    }
  }
}

TEST(Recipe, AutoCanHandOnJustWhatTheNormDid) {
  const dyt::Stream stream{.width = 64, .depth = 24, .follows_norms = true};
  const dyt::Start start =
      dyt::starting_values(Recipe::automatic, stream, {.role = Role::attention, .input_rms = 5});
  EXPECT_DOUBLE_EQ(start.alpha * start.weight * 5, 1);
}

TEST(Recipe, AutoExpectsAnUnmeasuredStreamToGrowWithEachBranch) {
  const dyt::Stream t5{.width = 512, .depth = 60, .reads_tokens = true, .embedding_rms = 1};
  const auto slope_at = [&](std::int64_t position) {
    const dyt::Site site{.role = Role::attention, .position = position};
    const dyt::Start start = dyt::starting_values(Recipe::automatic, t5, site);
    return start.alpha * start.weight;
  };
  EXPECT_DOUBLE_EQ(slope_at(0), 1);
  EXPECT_DOUBLE_EQ(slope_at(20), 0.25);
}

TEST(Recipe, AutoMakesRoomForADeeperStreamAndKeepsTheSlope) {
  for (const auto& [width, reads_tokens] : {std::pair{1024, false}, {256, true}}) {
    const dyt::Stream shallow{width, 8, reads_tokens};
    const auto at_depth = [&](std::int64_t depth) {
      dyt::Stream stream = shallow;
      stream.depth = depth;
      return dyt::starting_values(Recipe::automatic, stream, {Role::final});
    };
    EXPECT_DOUBLE_EQ(at_depth(32).alpha, at_depth(8).alpha / 2);
    EXPECT_DOUBLE_EQ(at_depth(32).weight, at_depth(8).weight * 2);
  }
}

TEST(Recipe, AutoBoundsABranchSoonerInADeeperLanguageModelAndKeepsTheSlope) {
  for (const auto& [depth, alpha] : {std::pair{4, 0.1}, {8, 0.1}, {16, 0.2}, {24, 0.3}}) {
    const auto start =
        dyt::starting_values(Recipe::automatic, {256, depth, true}, {Role::attention});
    EXPECT_NEAR(start.alpha, alpha, 1e-9);
    EXPECT_NEAR(start.alpha * start.weight, 1, 1e-9);
  }
}

TEST(Recipe, AutoHalvesABranchsInputAtFourTimesThatDepth) {
  const auto start = dyt::starting_values(Recipe::automatic, {256, 96, true}, {Role::attention});
  EXPECT_NEAR(start.alpha, 0.3, 1e-9);
  EXPECT_NEAR(start.alpha * start.weight, 0.5, 1e-9);
}

TEST(Recipe, AutoLiftsANarrowModelsPicturesOnlyWhileItIsShallow) {
  for (const auto& [depth, output] : {std::pair{2, 4.0}, {32, 0.5}, {512, 0.0625}, {20000, 0.01}}) {
    const dyt::Site site{.role = Role::attention, .input_rms = 1};
    const auto start = dyt::starting_values(Recipe::automatic, {64, depth, false}, site);
    EXPECT_NEAR(start.alpha * start.weight, output, 1e-9);
  }
}

TEST(Recipe, AutoGivesAWideModelsBranchesANarrowOnesOutputUpToALimit) {
  for (const auto& [depth, output] : {std::pair{2, 1.4}, {4, 1.4}, {32, 0.5}}) {
    const dyt::Site site{.role = Role::attention, .input_rms = 1};
    const auto start = dyt::starting_values(Recipe::automatic, {1024, depth, false}, site);
    EXPECT_NEAR(start.alpha * start.weight, output, 1e-9);
  }
}

TEST(Recipe, AutoHalvesAWideFeedForwardBlocksInputAndNotAttentions) {
  for (const auto& [role, output] : {std::pair{Role::attention, 1.0}, {Role::feed_forward, 0.5}}) {
    const auto start = dyt::starting_values(Recipe::automatic, {2048, 4, true}, {role, false, 1});
    EXPECT_NEAR(start.alpha, 0.3, 1e-9);
    EXPECT_NEAR(start.alpha * start.weight, output, 1e-9);
  }
}

TEST(Recipe, AutoStartsAWideModelsEmbeddingsSmaller) {
  for (const auto& [width, rms] : {std::pair{512, 1.0}, {1024, 0.5}, {2048, 0.25}, {8192, 0.25}}) {
    const dyt::Stream stream{.width = width, .reads_tokens = true, .embedding_rms = 0.02};
    EXPECT_NEAR(0.02 * dyt::stream_scale(Recipe::automatic, stream), rms, 1e-9);
  }
}

TEST(Recipe, AutoLetsAlphaMoveLessInADeeperStream) {
  for (const auto& [depth, share] : {std::pair{2, 0.1}, {8, 0.1}, {32, 0.025}, {400, 0.005}}) {
    EXPECT_NEAR(dyt::alpha_step({256, depth, false}, {Role::attention}), share, 1e-9);
  }
}

TEST(Recipe, AutoHoldsADeepLanguageModelsAlphas) {
  EXPECT_NEAR(dyt::alpha_step({256, 8, true}, {Role::feed_forward}), 0.1, 1e-9);
  EXPECT_NEAR(dyt::alpha_step({256, 24, true}, {Role::feed_forward}), 1e-4, 1e-9);
  EXPECT_NEAR(dyt::alpha_step({256, 32, true}, {Role::final}), 1e-4, 1e-9);
  EXPECT_NEAR(dyt::alpha_step({4096, 32, true}, {Role::final}), 1e-4, 1e-9);
}

TEST(Recipe, AutoStartsAWideLanguageModelWithSmallLogits) {
  for (const auto& [width, output] : {std::pair{64, 1.2}, {512, 1.2}, {2048, 0.6 * std::sqrt(2)}}) {
    const dyt::Site site{.role = Role::final, .input_rms = 1};
    const auto start = dyt::starting_values(Recipe::automatic, {width, 2, true}, site);
    EXPECT_NEAR(start.alpha * start.weight, output, 1e-9);
  }
}

TEST(Recipe, AutoNeverStartsALayerSaturatedOrAPostNormStackFading) {
  std::mt19937 random(0);
  std::uniform_real_distribution<double> exponent(-30, 8);
  for (int trial = 0; trial < 2000; ++trial) {
    const dyt::Stream stream{1 + static_cast<std::int64_t>(random() % 8192),
                             static_cast<std::int64_t>(random() % 200), random() % 2 == 0};
    const dyt::Site site{static_cast<Role>(random() % 12), false, std::exp2(exponent(random))};
    const dyt::Start start = dyt::starting_values(Recipe::automatic, stream, site);
    ASSERT_TRUE(start.alpha > 0 && start.weight >= 0.25 && start.weight < 1000);
    if (site.role == Role::post_norm) {
      const double gain =
          std::pow(start.alpha * start.weight * std::max(site.input_rms, 0.25), stream.depth);
      ASSERT_TRUE(gain > 0.999 && gain < 3.001) << gain;
    } else {
      ASSERT_LE(start.alpha * site.input_rms, 0.5001);
    }
  }
}

TEST(Recipe, AutoDoesNotScaleEmbeddingsThatAreLargeAlready) {
  for (const int width : {128, 4096}) {
    const dyt::Stream stream{.width = width, .reads_tokens = true, .embedding_rms = 1};
    EXPECT_EQ(dyt::stream_scale(Recipe::automatic, stream), 1);
  }
}

TEST(RecipeAbi, AcceptsTheLongerStructsOfANewerHeader) {
  struct {
    dyt_stream known{sizeof(dyt_stream) + sizeof(double), 4096, 0, 1, 0, 0, 0};
    double added = 7;
  } stream;
  struct {
    dyt_start known{sizeof(dyt_start) + sizeof(double), 0, 0};
    double added = 7;
  } start;
  const dyt_site site{sizeof site, DYT_ROLE_ATTENTION, 0, 0, 0};
  ASSERT_EQ(dyt_recipe_start(DYT_RECIPE_LLM, &stream.known, &site, &start.known), DYT_OK);
  EXPECT_EQ(start.known.alpha, 0.8);
  EXPECT_EQ(start.added, 7);
}

TEST(RecipeAbi, IgnoresWhatLiesPastTheShorterStructsOfAnOlderHeader) {
  const dyt_stream stream{offsetof(dyt_stream, follows_norms), 64, 0, 0, 0, 1, 1};
  const dyt_site site{offsetof(dyt_site, position), DYT_ROLE_ATTENTION, 0, 1, -1};
  dyt_start start{sizeof start, 0, 0};
  ASSERT_EQ(dyt_recipe_start(DYT_RECIPE_AUTO, &stream, &site, &start), DYT_OK);
  EXPECT_EQ(start.weight, 8);
}

TEST(RecipeAbi, NamesABadArgumentAndWritesNothing) {
  const dyt_stream stream{sizeof stream, 64, 0, 0, 0, 0, 0};
  const dyt_site site{sizeof site, DYT_ROLE_FINAL, 0, 0, 0};
  const auto refusal = [](dyt_recipe recipe, const dyt_stream& stream, const dyt_site& site) {
    dyt_start start{sizeof start, -1, -1};
    EXPECT_EQ(dyt_recipe_start(recipe, &stream, &site, &start), DYT_ERROR_ARGUMENT);
    EXPECT_EQ(start.alpha, -1);
    const std::string message = dyt_last_error();
    return message.substr(0, message.find(' '));
  };
  const double nan = std::numeric_limits<double>::quiet_NaN();
  EXPECT_EQ(refusal(9, stream, site), "recipe");
  EXPECT_EQ(refusal(0, {0, 64, 0, 0, 0, 0, 0}, site), "stream->struct_size");
  EXPECT_EQ(refusal(0, {sizeof stream, 0, 0, 0, 0, 0, 0}, site), "width");
  EXPECT_EQ(refusal(0, {sizeof stream, 64, -1, 0, 0, 0, 0}, site), "depth");
  EXPECT_EQ(refusal(0, {sizeof stream, 64, 0, 0, nan, 0, 0}, site), "embedding_rms");
  EXPECT_EQ(refusal(0, stream, {sizeof site, -1, 0, 0, 0}), "role");
  EXPECT_EQ(refusal(0, stream, {sizeof site, 0, 0, 0, -1}), "position");
  EXPECT_EQ(dyt_recipe_start(0, &stream, &site, nullptr), DYT_ERROR_ARGUMENT);
  EXPECT_EQ(dyt_recipe_stream_scale(0, &stream, nullptr), DYT_ERROR_ARGUMENT);
  EXPECT_EQ(dyt_recipe_choose(nullptr, nullptr, nullptr), DYT_ERROR_ARGUMENT);
}

}  // namespace
