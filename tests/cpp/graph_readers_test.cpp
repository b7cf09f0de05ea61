#include <gtest/gtest.h>

#include <functional>
#include <optional>
#include <set>
#include <stdexcept>
#include <string>

#include "graph/graph.hpp"
#include "graph/readers.hpp"
#include "graph/regions.hpp"
#include "graph_builder.hpp"

namespace dyt::graph::test {
namespace {

// What becomes of the norm's output y, and of its input x.
using Sequel = std::function<void(Builder& b, NodeId y, NodeId x)>;
constexpr ModuleId kNorm = 1;

Graph after_a_norm(const Sequel& then) {
  Builder b;
  const NodeId x = b.input();
  then(b, b.norm("norm", x), x);
  return b.graph;
}

// The first obstacle, or "folds".
std::string fold_outcome(const Sequel& then, bool has_bias = true) {
  Readers readers(has_bias ? std::set{kNorm} : std::set<ModuleId>());
  readers.add(after_a_norm(then));
  const NormReaders found = readers.of(kNorm);
  return found.obstacle ? *found.obstacle
                        : readers.obstacle_to(found.products.at(0), nullptr).value_or("folds");
}

TEST(Readers, ANormFoldsThroughCopiesAndPastOperatorsThatTakeOnlyItsShape) {
  EXPECT_EQ(fold_outcome([](Builder& b, NodeId y, NodeId) {
              b.apply(Op::blank, "zeros_like", {y});
              b.linear("a", b.apply(Op::copy, "to", {y}));
            }),
            "folds");
}

TEST(Readers, AnyOtherReaderIsNamed) {
  EXPECT_EQ(fold_outcome([](Builder& b, NodeId y, NodeId) { b.add(y, b.linear("a", y)); }),
            "the model reads its output (add)");
  EXPECT_EQ(fold_outcome([](Builder& b, NodeId y, NodeId) { b.output(y); }),
            "the model returns its output");
  EXPECT_EQ(fold_outcome([](Builder& b, NodeId y, NodeId) {
              const NodeId product = b.linear("a", y);
              b.graph.nodes[product].inputs[0].is_rearranged = true;
            }),
            "a does not take its channels whole and in order");
}

TEST(Readers, DropoutStandsInTheWayOfABiasAlone) {
  const auto dropping = [](double rate) {
    return [rate](Builder& b, NodeId y, NodeId) {
      b.linear("a", b.with_number(Op::dropout, "dropout", y, rate));
    };
  };
  EXPECT_EQ(fold_outcome(dropping(0.1)), "the model drops its bias (dropout)");
  EXPECT_EQ(fold_outcome(dropping(0.1), false), "folds");
  EXPECT_EQ(fold_outcome(dropping(0)), "folds");
}

TEST(Readers, AWeightMustServeNothingElseAndHaveRoomForABias) {
  EXPECT_EQ(fold_outcome([](Builder& b, NodeId y, NodeId x) {
              b.linear("a", y);
              b.linear("a", x);
            }),
            "a.weight also serves another input");
  EXPECT_EQ(fold_outcome([](Builder& b, NodeId y, NodeId) {
              const NodeId product = b.linear("a", y);
              b.graph.nodes[product].inputs[1].regions[0].shape[0] = 1;
            }),
            "a part of a.weight took no part in the example");
  EXPECT_EQ(fold_outcome([](Builder& b, NodeId y, NodeId) {
              b.linear("a", y);
              b.graph.modules.back().can_get_bias = false;
            }),
            "the product with a.weight has no bias, and cannot be given one");
}

TEST(Readers, PassesOfOneModelAddUp) {
  const Graph plain = after_a_norm([](Builder& b, NodeId y, NodeId) { b.linear("a", y); });
  Readers readers({});
  EXPECT_FALSE(readers.of(kNorm).has_run);
  readers.add(plain);
  readers.add(plain);
  const NormReaders found = readers.of(kNorm);
  EXPECT_TRUE(found.has_run && !found.obstacle);
  EXPECT_EQ(found.holders, std::set{0});
  ASSERT_EQ(found.products.size(), 1);
  const auto veto = [](ParameterId) { return std::optional<std::string>("it has a hook"); };
  EXPECT_EQ(readers.obstacle_to(found.products[0], veto), "it has a hook");

  readers.add(after_a_norm([](Builder& b, NodeId y, NodeId) { b.add(y, b.linear("a", y)); }));
  EXPECT_TRUE(readers.of(kNorm).obstacle);
  EXPECT_THROW(readers.add(Builder().graph), std::invalid_argument);
}

TEST(Regions, ATransposeIsDenseAndASliceOfColumnsOrARepeatIsNot) {
  EXPECT_TRUE(is_dense({0, 0, {3, 2}, {1, 3}}));
  EXPECT_FALSE(is_dense({0, 0, {2, 2}, {3, 1}}));
  EXPECT_FALSE(is_dense({0, 0, {2, 3}, {0, 1}}));
}

TEST(Regions, TwoHalvesCoverAParameterAndDoNotOverlap) {
  const Region first{0, 0, {3}, {1}}, second{0, 3, {3}, {1}};
  EXPECT_FALSE(overlap(first, second));
  EXPECT_TRUE(cover({second, first}, 6));
  EXPECT_FALSE(cover({second}, 6));
}

}  // namespace
}  // namespace dyt::graph::test
