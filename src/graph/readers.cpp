#include "graph/readers.hpp"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <set>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "graph/dataflow.hpp"
#include "graph/graph.hpp"
#include "graph/regions.hpp"

namespace dyt::graph {
namespace {

// The norm whose output the node's is, or a copy of.
std::optional<ModuleId> norm_behind(const Dataflow& flow, NodeId node) {
  const NodeId origin = flow.origin(node);
  if (flow[origin].op != Op::norm) return std::nullopt;
  return caller_of(flow.graph(), origin);
}

template <class Item>
void add_once(std::vector<Item>& items, const Item& item) {
  if (std::ranges::find(items, item) == items.end()) items.push_back(item);
}

}  // namespace

Readers::Readers(std::set<ModuleId> norms_with_bias)
    : norms_with_bias_(std::move(norms_with_bias)) {}

void Readers::add(const Graph& graph) {
  const Dataflow flow(graph);
  if (model_.modules.empty()) model_ = {graph.modules, graph.parameters, {}, {}};
  if (!std::ranges::equal(graph.modules, model_.modules, {}, &Module::name, &Module::name) ||
      !std::ranges::equal(graph.parameters, model_.parameters, {}, &Parameter::name,
                          &Parameter::name)) {
    throw std::invalid_argument("the model's modules or parameters changed between two passes");
  }
  reads_.resize(graph.parameters.size());
  for (NodeId node = 0; std::cmp_less(node, graph.nodes.size()); ++node) add_node(flow, node);
  for (const Call& call : graph.calls) {
    for (const NodeId result : call.results) {
      const auto norm = norm_behind(flow, result);
      if (norm && call.parent) norms_[*norm].holders.insert(graph.calls[*call.parent].module);
    }
  }
}

void Readers::add_node(const Dataflow& flow, NodeId id) {
  const Node& node = flow[id];
  if (node.op == Op::blank) return;
  const ModuleId caller = caller_of(flow.graph(), id);
  const std::string name = name_of(model_, caller);
  if (node.op == Op::norm) norms_[caller].has_run = true;
  const auto norm = node.inputs.empty() ? std::nullopt : norm_behind(flow, node.inputs[0].source);
  std::optional<Product> product;
  if (norm && node.is_affine) {
    product = add_product(flow, id, *norm);
  } else if (norm && node.op == Op::dropout) {
    // Dropout commutes with the weight, but in training it drops the bias too.
    if (node.inputs[1].value != 0 && norms_with_bias_.contains(*norm)) {
      refuse(*norm, name + " drops its bias (" + node.name + ")");
    }
  } else if (flow.origin(id) == id) {
    const std::string reason =
        node.op == Op::output ? node.name : name + " reads its output (" + node.name + ")";
    for (const Edge& edge : node.inputs) {
      if (const auto read = norm_behind(flow, edge.source)) refuse(*read, reason);
    }
  }
  for (const Edge& edge : node.inputs) {
    for (const Region& region : edge.regions) {
      add_once(reads_[region.parameter], Read{region, caller, product});
    }
  }
}

Product Readers::add_product(const Dataflow& flow, NodeId id, ModuleId norm) {
  const std::vector<Edge>& inputs = flow[id].inputs;
  Product product{norm, caller_of(flow.graph(), id), inputs[1].regions, std::nullopt};
  if (inputs.size() > 2) product.biases = inputs[2].regions;
  const std::string name = name_of(model_, product.caller);
  if (inputs[0].is_rearranged)
    refuse(norm, name + " does not take its channels whole and in order");
  for (auto edge = inputs.begin() + 1; edge != inputs.end(); ++edge) {
    if (const auto other = norm_behind(flow, edge->source)) {
      refuse(*other, name + " takes its output as a weight or bias");
    }
  }
  add_once(norms_[norm].products, product);
  return product;
}

void Readers::refuse(ModuleId norm, std::string reason) {
  if (!norms_[norm].obstacle) norms_[norm].obstacle = std::move(reason);
}

NormReaders Readers::of(ModuleId norm) const {
  const auto found = norms_.find(norm);
  return found == norms_.end() ? NormReaders() : found->second;
}

std::set<ModuleId> Readers::callers_reading(ParameterId parameter) const {
  std::set<ModuleId> callers;
  for (const Read& read : reads_.at(parameter)) callers.insert(read.caller);
  return callers;
}

std::optional<std::string> Readers::obstacle_to(const Product& product, const Veto& veto) const {
  if (auto reason = obstacle_in(product, product.weights, "weight", veto)) return reason;
  if (!norms_with_bias_.contains(product.norm)) return std::nullopt;
  const Region& weight = product.weights[0];
  if (!product.biases) {
    const Parameter& stored = model_.parameters[weight.parameter];
    if (stored.module == product.caller && model_.modules[stored.module].can_get_bias) {
      return std::nullopt;
    }
    return "the product with " + stored.name + " has no bias, and cannot be given one";
  }
  if (auto reason = obstacle_in(product, *product.biases, "bias", veto)) return reason;
  const Region& bias = product.biases->front();
  if (bias.shape == Shape{weight.shape.at(0)}) return std::nullopt;
  return model_.parameters[bias.parameter].name + " is not one value for each output";
}

std::optional<std::string> Readers::obstacle_in(const Product& product,
                                                const std::vector<Region>& regions,
                                                const std::string& part, const Veto& veto) const {
  if (regions.empty()) {
    return "the " + part + " in " + name_of(model_, product.caller) +
           " is computed or quantised, and not a plain parameter";
  }
  const Region& region = regions[0];
  const Parameter& stored = model_.parameters.at(region.parameter);
  if (regions.size() > 1) {
    return stored.name + " is tied to " + model_.parameters.at(regions[1].parameter).name;
  }
  if (auto reason = veto ? veto(region.parameter) : std::nullopt) return reason;
  const std::int64_t size = element_count(stored.shape);
  if (region.start < 0 || stop_of(region) > size || !is_dense(region) ||
      !is_dense({region.parameter, 0, stored.shape, stored.strides})) {
    return stored.name + " is read with gaps or repeats";
  }
  std::vector<Region> all_read;
  for (const Read& read : reads_[region.parameter]) {
    if (overlap(region, read.region) && read.product != product) {
      return stored.name + " also serves another input";
    }
    all_read.push_back(read.region);
  }
  if (cover(std::move(all_read), size)) return std::nullopt;
  return "a part of " + stored.name + " took no part in the example";
}

}  // namespace dyt::graph
