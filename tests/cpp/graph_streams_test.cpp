#include <gtest/gtest.h>

#include <functional>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "graph/graph.hpp"
#include "graph/streams.hpp"
#include "graph_builder.hpp"

namespace dyt::graph::test {
namespace {

// Gives the new state of the stream from the old one, x, and the norm's output, y.
using Block = std::function<NodeId(Builder& b, NodeId x, NodeId y)>;

Builder one_block(const Block& block) {
  Builder b;
  const NodeId x = b.lookup("tokens");
  b.enter("block", x);
  const NodeId sum = b.leave(block(b, x, b.norm("first", x)));
  b.output(b.norm("last", sum));
  return b;
}

Streams streams_in(const Builder& b) { return find_streams(b.graph, b.norms); }

std::string weight_name(const Builder& b, const Linear& linear) {
  return b.graph.parameters.at(linear.weight).name;
}

std::optional<FeedForward> block_with(const std::function<NodeId(Builder&, NodeId)>& neurons) {
  const Builder built = one_block(
      [&](Builder& b, NodeId x, NodeId y) { return b.add(x, b.linear("down", neurons(b, y))); });
  return streams_in(built).streams.at(0).stages.at(1).writers.at(0).block;
}

TEST(Streams, APreNormStreamHasItsTableEntranceReadersAndWriters) {
  const Builder built = one_block([](Builder& b, NodeId x, NodeId y) {
    const NodeId cast = b.apply(Op::copy, "to", {b.scale(y, 3)});
    return b.add(x, b.scale(b.attention("a", cast), 0.5));
  });
  const auto [streams, others] = streams_in(built);
  EXPECT_TRUE(others.empty());
  ASSERT_EQ(streams.size(), 1);
  const Stream& stream = streams[0];
  EXPECT_FALSE(stream.is_post_norm);
  EXPECT_EQ(stream.width, kWidth);
  EXPECT_EQ(stream.entrance, built.module("block"));
  EXPECT_FALSE(stream.tables.at(0).is_shared);
  const Reader& reader = stream.stages.at(0).norms.at(0).readers.at(0);
  EXPECT_EQ(weight_name(built, reader.linear), "a.qkv.weight");
  EXPECT_EQ(reader.factor, 3);
  const Writer& writer = stream.stages.at(1).writers.at(0);
  EXPECT_EQ(weight_name(built, writer.linear), "a.out.weight");
  EXPECT_EQ(writer.factor, 0.5);
  EXPECT_FALSE(writer.block);
  EXPECT_TRUE(stream.stages.at(1).norms.at(0).readers.empty());
}

TEST(Streams, BlocksSideBySideShareAStage) {
  const Builder built = one_block([](Builder& b, NodeId x, NodeId y) {
    const NodeId sum = b.add(x, b.attention("a", y));
    return b.add(sum, b.feed_forward("f", b.norm("second", x)));
  });
  const Stream stream = streams_in(built).streams.at(0);
  EXPECT_EQ(stream.stages.at(0).norms.size(), 2);
  EXPECT_EQ(stream.stages.at(1).writers.at(1).block.value_or(FeedForward{}).norm,
            built.module("second"));
}

TEST(Streams, ANormInsideABranchIsLeftOutAndTheStreamIsStillFound) {
  const Builder built = one_block([](Builder& b, NodeId x, NodeId y) {
    return b.add(x, b.linear("out", b.norm("inner", b.linear("in", y))));
  });
  const auto [streams, others] = streams_in(built);
  EXPECT_EQ(streams.size(), 1);
  ASSERT_EQ(others.size(), 1);
  EXPECT_TRUE(others[0].reason.starts_with("inner is no pre-norm"));
}

TEST(Streams, EachNormOfAnUnsuitableStreamNamesWhatIsInTheWay) {
  const std::vector<std::pair<std::string, Block>> cases{
      {"`relu` in block writes to the stream, and is no linear layer",
       [](Builder& b, NodeId x, NodeId y) { return b.add(x, b.relu(b.linear("a", y))); }},
      {"`add` in block scales, transposes or forks the stream",
       [](Builder& b, NodeId x, NodeId y) { return b.add(b.scale(x, 2), b.linear("a", y)); }},
      {"`relu` in block reads the residual stream, and is no norm",
       [](Builder& b, NodeId x, NodeId y) {
         b.relu(x);
         return b.add(x, b.linear("a", y));
       }},
      {"`relu` in block reads the output of first, and is no linear layer",
       [](Builder& b, NodeId x, NodeId y) { return b.add(x, b.linear("a", b.relu(y))); }},
      {"it returns the residual stream, from `embedding` in tokens",
       [](Builder& b, NodeId x, NodeId y) {
         b.output(x);
         return b.add(x, b.linear("a", y));
       }},
      {"the weight of `linear` in a is used more than once",
       [](Builder& b, NodeId x, NodeId y) { return b.add(x, b.linear("a", b.linear("a", y))); }},
      {"`linear` in a has no bias, and cannot be given one", [](Builder& b, NodeId x, NodeId y) {
         const NodeId sum = b.add(x, b.linear("a", y));
         b.graph.modules.back().can_get_bias = false;
         return sum;
       }}};
  for (const auto& [reason, block] : cases) {
    const auto [streams, others] = streams_in(one_block(block));
    EXPECT_TRUE(streams.empty()) << reason;
    ASSERT_EQ(others.size(), 2) << reason;
    for (const LoneNorm& norm : others) EXPECT_EQ(norm.reason, reason);
  }
}

TEST(Streams, ANormThatRunsTwiceOrOverOtherAxesIsOnNone) {
  Builder b;
  b.norm("image", b.norm("twice", b.norm("twice", b.input())));
  b.graph.modules.back().normalises_other_axes = true;
  const std::vector<LoneNorm> others = streams_in(b).others;
  ASSERT_EQ(others.size(), 2);
  EXPECT_EQ(others[0].reason, "twice runs 2 times in a forward pass, not once");
  EXPECT_EQ(others[1].reason, "image does not normalise the last axis alone");
}

TEST(Streams, AStreamFromAnInputNeedsAnEntrance) {
  Builder b;
  const NodeId x = b.input();
  b.norm("last", b.add(x, b.linear("a", b.norm("first", x))));
  EXPECT_EQ(streams_in(b).others.at(0).reason,
            "no module takes the input of first as its first argument");
  b.graph.calls[0].argument = x;
  EXPECT_EQ(streams_in(b).streams.at(0).entrance, 0);
}

TEST(Streams, APostNormStreamEndsAtANormThatSomethingElseReadsAndAnotherStarts) {
  Builder b;
  std::vector<NodeId> states{b.norm("0", b.lookup("tokens"))};
  for (const std::string name : {"1", "2", "3", "4"}) {
    const NodeId x = states.back();
    states.push_back(b.norm(name, b.add(x, b.feed_forward("f" + name, x))));
  }
  const Stream whole = streams_in(b).streams.at(0);
  EXPECT_TRUE(whole.is_post_norm);
  EXPECT_EQ(whole.stages.size(), 5);
  EXPECT_EQ(whole.tables.size(), 1);
  EXPECT_EQ(weight_name(b, whole.stages.at(1).norms.at(0).readers.at(0).linear), "f2.up.weight");
  EXPECT_TRUE(whole.stages.at(1).writers.at(0).block);

  b.output(states[2]);
  const auto [streams, others] = streams_in(b);
  EXPECT_TRUE(others.empty());
  ASSERT_EQ(streams.size(), 2);
  EXPECT_EQ(streams[0].stages.size(), 3);
  EXPECT_TRUE(streams[0].stages.back().norms.at(0).readers.empty());
  EXPECT_EQ(streams[1].stages.at(0).norms.at(0).module, b.module("3"));
  EXPECT_TRUE(streams[1].tables.empty());
}

TEST(Streams, AnActivationThatIsWrittenOutIsKnownByItsValues) {
  EXPECT_TRUE(block_with([](Builder& b, NodeId y) {
    const NodeId h = b.linear("up", y);
    return b.multiply(h, b.apply(Op::sigmoid, "sigmoid", {b.scale(h, 1.702)}));
  }));
  EXPECT_FALSE(block_with([](Builder& b, NodeId y) {
    return b.with_number(Op::power, "pow", b.relu(b.linear("up", y)), 2);
  }));
  EXPECT_FALSE(block_with(
      [](Builder& b, NodeId y) { return b.apply(Op::tanh, "tanh", {b.linear("up", y)}); }));
}

TEST(Streams, ABlockMayBeGatedButNotScaledOrReadFromOutside) {
  const auto gated = block_with([](Builder& b, NodeId y) {
    const NodeId up = b.linear("up", y);
    return b.multiply(up, b.apply(Op::rectifier, "silu", {b.linear("gate", y)}));
  });
  EXPECT_TRUE(gated && gated->up && gated->up->weight < gated->first.weight);
  EXPECT_FALSE(
      block_with([](Builder& b, NodeId y) { return b.relu(b.linear("up", b.scale(y, 2))); }));
  EXPECT_FALSE(block_with([](Builder& b, NodeId y) {
    const NodeId h = b.linear("up", y);
    b.output(h);
    return b.relu(h);
  }));
}

TEST(Streams, AnEdgeFromALaterNodeIsRefused) {
  Builder b;
  b.relu(0);
  EXPECT_THROW(streams_in(b), std::invalid_argument);
}

}  // namespace
}  // namespace dyt::graph::test
