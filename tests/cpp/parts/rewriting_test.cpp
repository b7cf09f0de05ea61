#include <gtest/gtest.h>

#include <random>

#include "export/fusion.hpp"
#include "export/opsets.hpp"
#include "export/preparation.hpp"

namespace dyt::exporting {
namespace {

constexpr Index kWidth = 3;
using Numbers = std::vector<float>;
using Ops = std::vector<std::string>;

Numbers times_matrix(const Numbers& rows, const Numbers& matrix) {
  Numbers result(rows.size());
  for (std::size_t at = 0; at < rows.size(); ++at) {
    for (std::size_t k = 0; k < kWidth; ++k)
      result[at] += rows[at - at % kWidth + k] * matrix[k * kWidth + at % kWidth];
  }
  return result;
}

// On one token of three channels.
class Toy {
 public:
  Graph graph;
  Value* x;

  Toy() {
    graph.declare(Value{"x", kFloat, Shape{1, kWidth}, nullptr, true});
    x = graph.find("x");
  }

  Value* add(const std::string& op, const Values& inputs) { return graph.add(op, inputs, x); }
  Value* with(const std::string& op, Value* operand, const Shape& shape = {kWidth}) {
    Numbers values(product(shape));
    for (float& value : values) value = std::uniform_real_distribution<float>(0.5, 1.5)(random_);
    return add(op, {operand, graph.constant(Reals(shape, values))});
  }
  Value* linear(Value* operand) { return with("Add", with("MatMul", operand, {kWidth, kWidth})); }

  Ops ops() {
    Ops found;
    for (const Node* node : graph.nodes()) found.push_back(node->op);
    return found;
  }

  static Numbers run(const Value* value) {
    if (value->is_input) return {0.3F, -0.2F, 0.1F};
    if (value->is_constant()) return value->reals().values();
    const Node& node = *value->producer;
    Numbers a = run(node.inputs[0]);
    const Numbers b = node.inputs.size() > 1 ? run(node.inputs[1]) : a;
    if (node.op == "MatMul") return times_matrix(a, b);
    for (std::size_t i = 0; i < a.size(); ++i) {
      const float p = a[i], q = b[i % b.size()];
      const std::map<std::string, float> results{{"Add", p + q},       {"Mul", p * q},
                                                 {"Div", p / q},       {"Tanh", std::tanh(p)},
                                                 {"Erf", std::erf(p)}, {"Pow", std::pow(p, q)}};
      a[i] = results.at(node.op);
    }
    return a;
  }

  // Simplifies it, and checks that its output stays.
  Ops simplified(Value* y) {
    graph.expose(y, "y");
    const Numbers before = run(y);
    simplify(graph, [](const Reals& a, const Reals& b) {
      return Reals(a.shape(), times_matrix(a.values(), b.values()));
    });
    const Numbers after = run(y);
    for (Index i = 0; i < kWidth; ++i)
      EXPECT_NEAR(after[i], before[i], 1e-4 * (1 + std::abs(before[i])));
    return ops();
  }

 private:
  std::mt19937 random_{0};
};

TEST(Simplify, OnlyTheTanhOfADytBetweenLinearLayersIsLeft) {
  Toy toy;
  Value* squashed = toy.add("Tanh", {toy.with("Mul", toy.linear(toy.x), {})});
  EXPECT_EQ(toy.simplified(toy.linear(toy.with("Add", toy.with("Mul", squashed)))),
            (Ops{"MatMul", "Add", "Tanh", "MatMul", "Add"}));
}

TEST(Simplify, AGainStaysIfItsOperandHasAnotherReader) {
  Toy toy;
  Value* stream = toy.linear(toy.x);
  Value* squashed = toy.add("Tanh", {toy.with("Mul", stream, {})});
  EXPECT_EQ(toy.simplified(toy.add("Add", {stream, squashed})),
            (Ops{"MatMul", "Add", "Mul", "Tanh", "Add"}));
}

TEST(Simplify, AnyMixOfLayersKeepsItsOutputAndGetsNoLonger) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    Toy toy;
    Values made{toy.x};
    while (made.size() < 8) {
      Value* last = made.back();
      switch (random() % 6) {
        case 0:
          made.push_back(toy.linear(last));
          break;
        case 1:
          made.push_back(toy.with("Add", last));
          break;
        case 2:
          made.push_back(toy.with("Mul", last));
          break;
        case 3:
          made.push_back(toy.with("Div", last, {}));
          break;
        case 4:
          made.push_back(toy.add("Tanh", {last}));
          break;
        default:
          made.push_back(toy.add("Add", {last, made[random() % made.size()]}));
      }
    }
    const std::size_t before = toy.ops().size();
    EXPECT_LE(toy.simplified(made.back()).size(), before) << seed;
  }
}

TEST(Opsets, GeluIsSpeltOutInBothItsForms) {
  for (const std::string form : {"none", "tanh"}) {
    Toy toy;
    Value* y = toy.graph.add("Gelu", {toy.x}, toy.x, {{"approximate", form}});
    toy.graph.expose(y, "y");
    lower_to_opset(toy.graph, 19);
    EXPECT_NEAR(Toy::run(y)[0], 0.18537, 1e-5) << form;  // 0.3 times the normal distribution at 0.3
  }
}

Ops fused(bool is_from_other_input) {
  Toy toy;
  toy.graph.declare(Value{"other", kFloat, toy.x->shape, nullptr, true});
  Value* residual = is_from_other_input ? toy.graph.find("other") : toy.x;
  Value* sum = toy.add("Add", {residual, toy.linear(toy.x)});
  toy.graph.expose(toy.add("dyt::DyT", {sum, toy.graph.number(0.5)}), "y");
  absorb_additions(toy.graph, {});
  return toy.ops();
}

TEST(Fusion, TakesTheBiasAndTheResidualUnlessTheyComeFromDifferentInputs) {
  EXPECT_EQ(fused(false), (Ops{"MatMul", "dyt::AddDyT"}));
  EXPECT_EQ(fused(true), (Ops{"MatMul", "Add", "Add", "dyt::DyT"}));
}

}  // namespace
}  // namespace dyt::exporting
