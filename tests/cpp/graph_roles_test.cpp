#include <gtest/gtest.h>

#include <cstdint>
#include <vector>

#include "dyt/recipe.hpp"
#include "graph/embeddings.hpp"
#include "graph/graph.hpp"
#include "graph/roles.hpp"
#include "graph_builder.hpp"

namespace dyt::graph::test {
namespace {

std::vector<Role> roles_in(const Builder& b) {
  std::vector<Role> roles;
  for (const NormRole& norm : find_roles(b.graph).norms) roles.push_back(norm.role);
  return roles;
}

void add_transformer_block(Builder& b, NodeId x) {
  x = b.add(x, b.attention("a", b.norm("0", x)));
  x = b.add(x, b.feed_forward("f", b.norm("1", x)));
  b.norm("2", x);
}

TEST(Roles, PreNormsAreNamedAfterTheirBranchAndCountTheBranchesBefore) {
  Builder b;
  add_transformer_block(b, b.input());
  EXPECT_EQ(roles_in(b), (std::vector{Role::attention, Role::feed_forward, Role::final}));
  std::int64_t depth = 0;
  for (const NormRole& norm : find_roles(b.graph).norms) {
    EXPECT_EQ(norm.depth, depth++);
    EXPECT_FALSE(norm.reads_tokens);
  }
}

TEST(Roles, TheLastOfAStackOfPostNormsIsOneToo) {
  Builder b;
  NodeId x = b.norm("0", b.lookup("tokens"));
  x = b.norm("1", b.add(x, b.attention("a", x)));
  b.norm("2", b.add(x, b.feed_forward("f", x)));
  EXPECT_EQ(roles_in(b), (std::vector{Role::embedding, Role::post_norm, Role::post_norm}));
}

TEST(Roles, NormsInsideABranchAreToldApartByWhatFollows) {
  Builder b;
  const NodeId x = b.input();
  const NodeId keys = b.norm("1", b.linear("k", b.norm("0", x)));
  const NodeId mixed = b.norm("2", b.apply(Op::attention, "attention", {keys}));
  b.add(x, b.norm("3", b.linear("out", mixed)));
  EXPECT_EQ(roles_in(b),
            (std::vector{Role::attention, Role::query_key, Role::inner, Role::branch_output}));
}

TEST(Roles, ASoftmaxIsAttentionOnlyAfterAProductOfActivations) {
  for (const bool has_product : {true, false}) {
    Builder b;
    const NodeId x = b.input();
    NodeId scores = b.linear("a", b.norm("0", x));
    if (has_product) scores = b.apply(Op::product, "matmul", {scores, scores});
    b.add(x, b.apply(Op::softmax, "softmax", {scores}));
    EXPECT_EQ(roles_in(b).at(0), has_product ? Role::attention : Role::feed_forward);
  }
}

TEST(Roles, WithNoResidualConnectionTheyAreUnknown) {
  Builder b;
  b.linear("a", b.norm("0", b.input()));
  EXPECT_EQ(roles_in(b), std::vector{Role::unknown});
}

TEST(Roles, TheEmbeddingsOfOneStreamAreAGroup) {
  Builder b;
  const NodeId tokens = b.scale(b.lookup("tokens"), 8);
  const NodeId positions = b.lookup("positions");
  b.graph.nodes[b.graph.nodes[positions].inputs[1].source].op = Op::constant;
  add_transformer_block(b, b.add(tokens, positions));
  const Roles roles = find_roles(b.graph);
  ASSERT_EQ(roles.embedding_groups.size(), 1);
  const auto& [embeddings, norms] = roles.embedding_groups[0];
  ASSERT_EQ(embeddings.size(), 2);
  EXPECT_EQ(embeddings[0].module, b.module("tokens"));
  EXPECT_TRUE(embeddings[0].looks_up_tokens && embeddings[0].is_rescaled);
  EXPECT_FALSE(embeddings[1].looks_up_tokens || embeddings[1].is_rescaled);
  EXPECT_EQ(norms, b.norms);
  EXPECT_TRUE(roles.norms.back().reads_tokens);
}

TEST(Roles, ALayerThatReturnsMoreThanItsEmbeddingsIsNotNamedAsTheirs) {
  Builder b;
  const NodeId tokens = b.lookup("tokens");
  b.graph.calls.back().returns_tensor = false;
  add_transformer_block(b, tokens);
  EXPECT_FALSE(find_roles(b.graph).embedding_groups.at(0).embeddings.at(0).module);
}

TEST(Roles, OnlyANormalisationOfActivationsIsAnInlineNorm) {
  Builder b;
  b.apply(Op::inverse_root, "rsqrt", {b.apply(Op::constant, "constant", {})});
  const NodeId root = b.apply(Op::inverse_root, "rsqrt", {b.input()});
  EXPECT_EQ(find_roles(b.graph).inline_norms, std::vector{root});
}

}  // namespace
}  // namespace dyt::graph::test
