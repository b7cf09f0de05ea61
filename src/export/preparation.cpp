#include "export/preparation.hpp"

#include "export/attention.hpp"
#include "export/layouts.hpp"

namespace dyt::exporting {
namespace {

// A masked score lies this far below the lowest row's best, where a share rounds to 0 in 8 bits.
constexpr double kDepthInInt8 = 9;
// A float file must be right on inputs that were not seen, so there it lies below every score.
constexpr double kDepthInFloat = 12;
constexpr double kShareSteps = 256;  // from 0 to 1, as integer runtimes round a softmax
// Shares get 16 bits if rounding them to 8 changes a row's sum by this much, on average.
constexpr double kLostShare = 0.12;

// The inputs past which a function of one value is nearly constant.
Range flat_beyond(const std::string& op) {
  if (op == "Tanh") return {-2.5, 2.5};
  if (op == "Erf") return {-2, 2};
  if (op == "Sigmoid") return {-6, 6};
  if (op == "Gelu") return {.low = -4};
  if (op == "Relu") return {.low = 0};
  return {};
}

std::vector<Node*> softmaxes_in(Graph& graph) {
  std::vector<Node*> nodes = graph.nodes();
  std::erase_if(nodes, [](const Node* node) { return node->op != "Softmax"; });
  return nodes;
}

}  // namespace

void simplify(Graph& graph, const Multiply& multiply) {
  const Rule into_reader = [&](Graph& same, Node& node) {
    return fold_into_reader(same, node, multiply);
  };
  graph.apply({gemm_as_product, unflatten_product});
  graph.apply({divide_by_multiplying, split_fused_layer});
  graph.apply({pick_token_early});
  graph.apply({into_reader, join_offsets, join_transposes});
  graph.apply({fold_into_writers, join_offsets});
}

void watch_softmaxes(Graph& graph) {
  for (const Node* softmax : softmaxes_in(graph)) {
    Value *scores = softmax->inputs[0], *shares = softmax->output();
    graph.insert_after(*shares);
    const auto watch = [&](const char* name, const char* reduction, Value* value) {
      graph.expose(graph.add(reduction, {value}, nullptr, {{"keepdims", 0}}), shares->name + name);
    };
    const auto if_seen = [&](Value* score, Value* then, double otherwise) {
      Value* is_seen = graph.add("Greater", {score, graph.number(kMasked)});
      return graph.add("Where", {is_seen, then, graph.number(otherwise)});
    };
    Value* axes = graph.sizes({softmax->attribute("axis", -1)});
    Value* best = graph.add("ReduceMax", {scores, axes});
    Value* codes = graph.add("Round", {graph.add("Mul", {shares, graph.number(kShareSteps)})});
    Value* sums = graph.add("ReduceSum", {codes, axes});
    Value* lost = graph.add("Abs", {graph.add("Sub", {sums, graph.number(kShareSteps)})});
    watch(":lowest", "ReduceMin", if_seen(scores, scores, -kMasked));
    watch(":lowest best", "ReduceMin", if_seen(best, best, -kMasked));
    watch(":lost codes", "ReduceSum", if_seen(best, lost, 0));
    watch(":rows", "ReduceSum", if_seen(best, graph.number(1), 0));
  }
}

Preparation::Preparation(Graph& graph, const Observations& softmaxes, bool is_for_int8) {
  Masks masks(graph);
  for (const Node* softmax : softmaxes_in(graph)) {
    const std::string name = softmax->output()->name;
    const auto least = [&](const char* key) { return std::ranges::min(softmaxes.at(name + key)); };
    const auto total = [&](const char* key) {
      const std::vector<double>& values = softmaxes.at(name + key);
      return std::reduce(values.begin(), values.end());
    };
    const double floor =
        is_for_int8 ? least(":lowest best") - kDepthInInt8 : least(":lowest") - kDepthInFloat;
    const auto [scores, raised, shares] = masks.rewrite(*softmax, floor);
    lowest_scores_[scores->name] = floor;
    for (const Value* value : raised) lowest_scores_[value->name] = 0;
    if (total(":lost codes") > kLostShare * kShareSteps * total(":rows")) {
      for (const Value* value : shares) wide_shares_.push_back(value->name);
    }
  }
  if (is_for_int8) graph.apply({product_as_gemm});
}

Range Preparation::limits(const Value& value) const {
  if (const auto found = lowest_scores_.find(value.name); found != lowest_scores_.end())
    return {.low = found->second};
  const std::vector<Node*> readers = value.readers();
  if (readers.size() != 1 || readers[0] == nullptr) return {};
  return readers[0]->op == "Reshape" ? limits(*readers[0]->output()) : flat_beyond(readers[0]->op);
}

}  // namespace dyt::exporting
