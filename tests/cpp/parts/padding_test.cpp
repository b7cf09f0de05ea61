#include <gtest/gtest.h>

#include <algorithm>

#include "padding/real_tokens.hpp"

namespace dyt::padding {
namespace {

// Two texts of three positions. The second has one token.
const Mask kMask{"attention_mask", 2, 3, {true, true, true, true, false, false}};
constexpr Call kCall{0, 0};

// A model with one norm, whose rows at `real` do not depend on the padding.
class OneNorm final : public Trials {
 public:
  OneNorm(Shape shape, Flags real) : shape_(std::move(shape)), real_(std::move(real)) {}

  [[nodiscard]] const Masks& masks() const override { return masks_; }
  [[nodiscard]] double rounding() const override { return 1e-4; }
  Sketches as_given() override { return run(0); }
  std::optional<Sketches> with_other_padding(bool /*unused*/) override { return run(100); }
  std::optional<Sketches> with_some_other_padding(bool /*unused*/) override { return run(100); }
  Sketches without_masks() override { return run(100); }
  std::optional<Sketches> with_other_target() override { return run(0); }
  Sketches disturbed(const std::map<Call, Flags>& /*unused*/) override { return run(0); }

  int passes = 0;

 private:
  Sketches run(float padding) {
    ++passes;
    Sketch sketch{kCall, shape_, {}};
    float value = 1;
    for (const bool is_real : real_)
      sketch.rows.insert(sketch.rows.end(), kSketchWidth, ++value + (is_real ? 0 : padding));
    return {sketch};
  }

  Masks masks_{{kMask}};
  Shape shape_;
  Flags real_;
};

TEST(Padding, IsFoundHoweverTheModelLaysItsTokensOutAndThenNeedsNoMorePasses) {
  const std::vector<std::pair<Shape, Flags>> layouts{
      {{2, 3}, {true, true, true, true, false, false}},
      {{3, 2}, {true, true, true, false, true, false}},
      {{6}, {true, true, true, true, false, false}},
      {{6}, {true, true, true, false, true, false}},
      {{2, 4}, {true, true, true, true, true, true, false, false}},  // after a class token
  };
  for (const auto& [shape, real] : layouts) {
    KnownLayouts known;
    OneNorm first(shape, real), second(shape, real);
    EXPECT_EQ(RealTokens(known, first).at(kCall, shape), real);
    EXPECT_EQ(RealTokens(known, second).at(kCall, shape), real);
    // Only a model that appends tokens can show whether those matter.
    if (real.size() == kMask.real.size()) {
      EXPECT_EQ(second.passes, 0);
    }
  }
}

TEST(Padding, OfTokensThatARouterGatheredIsMeasuredOnEachBatch) {
  KnownLayouts known;
  for (const Flags& real : {Flags{false, true, true, true}, Flags{true, true, false, true}}) {
    OneNorm model({4}, real);
    EXPECT_EQ(RealTokens(known, model).at(kCall, {4}), real);
  }
}

TEST(Padding, ThatReachesEveryTokenOfItsExampleCountsAsReal) {
  KnownLayouts known;
  OneNorm model({2, 3}, {true, true, true, false, false, false});
  EXPECT_EQ(RealTokens(known, model).at(kCall, {2, 3}), std::nullopt);
}

}  // namespace
}  // namespace dyt::padding
