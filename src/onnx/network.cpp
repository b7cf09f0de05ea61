#include "onnx/network.hpp"

#include <algorithm>

#include "onnx/refusal.hpp"

namespace dyt::onnx {
namespace {

void add_outer_inputs(const proto::GraphProto& graph, Names& names) {
  std::set<std::string> own;
  for (const auto& input : graph.input()) own.insert(input.name());
  for (const auto& constant : graph.initializer()) own.insert(constant.name());
  for (const Node& node : graph.node()) own.insert(node.output().begin(), node.output().end());
  Names read;
  for (const Node& node : graph.node())
    std::ranges::copy(inputs_of(node), std::back_inserter(read));
  for (const auto& output : graph.output()) read.push_back(output.name());
  std::ranges::copy_if(read, std::back_inserter(names),
                       [&](const std::string& name) { return !own.contains(name); });
}

template <class Values>
void keep_named(Values& values, const auto& is_kept) {
  const auto is_gone = [&](const proto::ValueInfoProto& each) { return !is_kept(each.name()); };
  values.erase(std::remove_if(values.begin(), values.end(), is_gone), values.end());
}

}  // namespace

std::vector<const proto::ValueInfoProto*> Network::inputs() const {
  std::vector<const proto::ValueInfoProto*> found;
  for (const auto& input : header.graph().input()) {
    if (!constants.contains(input.name())) found.push_back(&input);
  }
  return found;
}

Names Network::output_names() const {
  Names names;
  for (const auto& output : header.graph().output()) names.push_back(output.name());
  return names;
}

std::optional<Tensor> Network::constant(const std::string& name) const {
  const auto found = constants.find(name);
  if (found == constants.end() || !found->second->has_raw_data()) return std::nullopt;
  const proto::TensorProto& stored = *found->second;
  if (size_of(stored.data_type()) == 0) return std::nullopt;
  return Tensor{stored.data_type(),
                {stored.dims().begin(), stored.dims().end()},
                {found->second, const_cast<char*>(stored.raw_data().data())}};
}

std::optional<double> Network::number(const std::string& name) const {
  const std::optional<Tensor> values = constant(name);
  if (!values || values->size() != 1) return std::nullopt;
  return values->to(proto::TensorProto::DOUBLE).as<double>()[0];
}

const Shape& Network::shape(const std::string& name) const {
  static const Shape unknown;
  const auto found = traced.find(name);
  return found == traced.end() ? unknown : found->second.shape;
}

Type Network::type(const std::string& name) const {
  const auto found = traced.find(name);
  return found == traced.end() ? 0 : found->second.type;
}

void Network::set_constant(const std::string& name, const Tensor& values) {
  const auto stored = std::make_shared<proto::TensorProto>();
  stored->set_name(name);
  stored->set_data_type(values.type);
  stored->mutable_dims()->Add(values.shape.begin(), values.shape.end());
  stored->mutable_raw_data()->assign(static_cast<const char*>(values.memory.get()),
                                     values.bytes().size());
  constants[name] = stored;
  traced[name] = {values.type, values.shape};
}

void Network::tidy() {
  const Wiring wiring(*this);
  const Names outputs = output_names();
  const std::vector<const Node*> needed = wiring.needed_for(outputs, {});
  // Asking for each in turn keeps the order that they had, wherever that will do.
  Names in_order;
  for (const Node* node : std::set(needed.begin(), needed.end())) {
    in_order.insert(in_order.end(), node->output().begin(), node->output().end());
  }
  std::vector<Node> sorted;
  std::set<std::string> used(outputs.begin(), outputs.end());
  for (const Node* node : wiring.needed_for(in_order, {})) {
    sorted.push_back(*node);
    for (const std::string& input : inputs_of(*node)) used.insert(input);
  }
  nodes = std::move(sorted);

  proto::GraphProto& graph = *header.mutable_graph();
  const auto is_used = [&](const std::string& name) { return used.contains(name); };
  keep_named(*graph.mutable_value_info(), is_used);
  keep_named(*graph.mutable_input(),
             [&](const std::string& name) { return is_used(name) || !constants.contains(name); });
  std::erase_if(constants, [&](const auto& each) { return !is_used(each.first); });
}

Wiring::Wiring(const Network& network) {
  for (const Node& node : network.nodes) {
    for (const std::string& input : inputs_of(node)) {
      std::vector<const Node*>& readers = readers_[input];
      if (readers.empty() || readers.back() != &node) readers.push_back(&node);
    }
    for (const std::string& output : node.output()) {
      if (!output.empty() && !writers_.emplace(output, &node).second) {
        refuse("{} writes {}, as another node does", describe(node), output);
      }
    }
  }
  for (const std::string& name : network.output_names()) outputs_.insert(name);
}

const Node* Wiring::writer(const std::string& value) const {
  const auto found = writers_.find(value);
  return found == writers_.end() ? nullptr : found->second;
}

const Node* Wiring::writer(const std::string& value, std::string_view op) const {
  const Node* node = writer(value);
  return node != nullptr && node->op_type() == op ? node : nullptr;
}

const std::vector<const Node*>& Wiring::readers(const std::string& value) const {
  static const std::vector<const Node*> none;
  const auto found = readers_.find(value);
  return found == readers_.end() ? none : found->second;
}

const Node* Wiring::only_reader(const std::string& value) const {
  return readers(value).size() == 1 && !is_output(value) ? readers(value)[0] : nullptr;
}

std::vector<const Node*> Wiring::needed_for(const Names& targets,
                                            const std::set<std::string>& known) const {
  std::vector<const Node*> order;
  std::map<const Node*, bool> is_done;
  std::vector<std::pair<const Node*, Names>> path{{nullptr, {targets.rbegin(), targets.rend()}}};
  while (!path.empty()) {
    auto& [node, pending] = path.back();
    if (pending.empty()) {
      if (node != nullptr) order.push_back(node);
      is_done[node] = true;
      path.pop_back();
      continue;
    }
    const Node* source = known.contains(pending.back()) ? nullptr : writer(pending.back());
    pending.pop_back();
    if (source == nullptr) continue;
    if (const auto [entry, is_new] = is_done.emplace(source, false); is_new) {
      const Names inputs = inputs_of(*source);
      path.emplace_back(source, Names(inputs.rbegin(), inputs.rend()));
    } else if (!entry->second) {
      refuse("{} depends on its own output", describe(*source));
    }
  }
  return order;
}

Names inputs_of(const Node& node) {
  Names names(node.input().begin(), node.input().end());
  for (const proto::AttributeProto& each : node.attribute()) {
    if (each.has_g()) add_outer_inputs(each.g(), names);
  }
  std::erase(names, "");
  return names;
}

std::string input_at(const Node& node, int place) {
  return place < node.input_size() ? node.input(place) : std::string();
}

const std::string& other_input(const Node& node, const std::string& one) {
  return node.input(node.input(0) == one ? 1 : 0);
}

bool is_one_of(const Node& node, std::initializer_list<std::string_view> ops) {
  return std::ranges::find(ops, node.op_type()) != ops.end();
}

const proto::AttributeProto* attribute(const Node& node, std::string_view name) {
  for (const proto::AttributeProto& each : node.attribute()) {
    if (each.name() == name) return &each;
  }
  return nullptr;
}

Index integer(const Node& node, std::string_view name, Index otherwise) {
  const proto::AttributeProto* found = attribute(node, name);
  return found == nullptr ? otherwise : found->i();
}

float real(const Node& node, std::string_view name, float otherwise) {
  const proto::AttributeProto* found = attribute(node, name);
  return found == nullptr ? otherwise : found->f();
}

std::string name_of(const Node& node) {
  return node.name().empty() && node.output_size() > 0 ? node.output(0) : node.name();
}

std::string describe(const Node& node) {
  return fmt::format("the node {} ({})", name_of(node), node.op_type());
}

}  // namespace dyt::onnx
