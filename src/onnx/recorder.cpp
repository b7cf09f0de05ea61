#include "onnx/recorder.hpp"

#include <algorithm>
#include <limits>

#include "graph/roles.hpp"

namespace dyt::onnx {
namespace {

using graph::Edge;
using graph::NodeId;
using graph::Op;

Op op_of(const Node& node) {
  static const std::vector<std::pair<Op, std::vector<std::string_view>>> table{
      {Op::blank, {"Shape", "Size", "ConstantOfShape"}},
      {Op::product, {"MatMul", "FusedMatMul", "Gemm", "Einsum"}},
      {Op::convolution, {"Conv"}},
      {Op::softmax, {"Softmax"}},
      {Op::mixing, {"CumSum", "Exp", "DFT", "AveragePool"}},
      {Op::routing, {"TopK"}},
      {Op::add, {"Add"}},
      {Op::multiply, {"Mul"}},
      {Op::divide, {"Div"}},
      {Op::power, {"Pow"}},
      {Op::rectifier,
       {"Relu", "LeakyRelu", "Elu", "Celu", "Mish", "HardSwish", "Swish", "Gelu", "FastGelu",
        "QuickGelu"}},
      {Op::sigmoid, {"Sigmoid"}},
      {Op::tanh, {"Tanh"}},
      {Op::erf, {"Erf"}},
      {Op::activation, {"Clip", "Softplus", "PRelu", "HardSigmoid"}},
  };
  for (const auto& [op, names] : table) {
    if (std::ranges::count(names, node.op_type()) > 0) return op;
  }
  return node.op_type().ends_with("Attention") ? Op::attention : Op::other;
}

class Recorder {
 public:
  Recorder(const Network& network, std::vector<NormSite>& norms)
      : network_(network), wiring_(network) {
    for (NormSite& site : norms) norms_[site.output] = &site;
    graph_.modules.emplace_back();
    graph_.calls.emplace_back();
  }

  Recording record() {
    for (const auto* input : network_.inputs()) {
      const bool is_activation = is_real(network_.type(input->name()));
      sources_[input->name()] = add_node({Op::input, "input", 0, {}, is_activation});
      if (is_activation && !graph_.calls[0].argument)
        graph_.calls[0].argument = sources_[input->name()];
    }
    // The inside of a norm is left out, unless something else reads it.
    Names wanted = network_.output_names();
    std::set<std::string> known;
    for (const auto& [output, site] : norms_) {
      wanted.push_back(site->input);
      known.insert(output);
    }
    const std::vector<const Node*> found = wiring_.needed_for(wanted, known);
    const std::set needed(found.begin(), found.end());
    for (const Node& node : network_.nodes) {
      if (const auto norm = norms_.find(node.output(0)); norm != norms_.end()) {
        add_norm(*norm->second);
      } else if (needed.contains(&node) && !sources_.contains(node.output(0))) {
        add(node);
      }
    }
    add_node({Op::output, "the model returns its output", 0, edges(network_.output_names())});
    return {std::move(graph_), std::move(slots_)};
  }

 private:
  // Each node is a module of its own, so that the core's messages name it.
  graph::ModuleId enter(const std::string& name) {
    const auto module = static_cast<graph::ModuleId>(graph_.modules.size());
    graph_.modules.push_back({name, true, true});
    graph_.calls.push_back({module, 0, std::nullopt, {}});
    return module;
  }
  [[nodiscard]] graph::CallId call() const {
    return static_cast<graph::CallId>(graph_.calls.size() - 1);
  }

  NodeId add_node(graph::Node node) {
    graph_.nodes.push_back(std::move(node));
    return static_cast<NodeId>(graph_.nodes.size() - 1);
  }

  Edge edge(const std::string& name) {
    if (!sources_.contains(name)) sources_[name] = add_node({Op::constant, "constant", 0, {}});
    const Type type = network_.type(name);
    const bool is_index = type == kInt64 || type == proto::TensorProto::INT32;
    Edge made;
    made.source = sources_[name];
    made.shape = network_.shape(name);
    made.element = is_index ? graph::Element::index : graph::Element::other;
    if (is_real(type) || type == 0) made.element = graph::Element::real;
    made.value = network_.number(name);
    return made;
  }

  std::vector<Edge> edges(const Names& names) {
    std::vector<Edge> all;
    for (const std::string& name : names) all.push_back(edge(name));
    return all;
  }

  Edge parameter(Slot slot, const Shape& shape) {
    const auto id = static_cast<graph::ParameterId>(slots_.size());
    const Shape strides = shape.size() == 2 ? Shape{shape[1], 1} : Shape{1};
    graph_.parameters.push_back({slot.constant, graph_.calls.back().module, shape, strides});
    Edge made = edge(slot.constant);
    made.shape = shape;
    made.regions = {{id, 0, shape, strides}};
    slots_.push_back(std::move(slot));
    return made;
  }

  // Of a float32 constant. Otherwise empty.
  [[nodiscard]] Shape constant_shape(const std::string& name) const {
    const std::optional<Tensor> values = network_.constant(name);
    return values && values->type == kFloat && values->size() > 0 ? values->shape : Shape();
  }

  [[nodiscard]] bool is_vector(const std::string& name, Index size) const {
    const Shape shape = constant_shape(name);
    return !shape.empty() && shape.back() == size && element_count(shape) == size;
  }

  void add_norm(NormSite& site) {
    site.norm.module = enter(site.name);
    sources_[site.output] = add_node({Op::norm, "norm", call(), {edge(site.input)}});
  }

  void add(const Node& node) {
    enter(name_of(node));
    if (add_linear(node)) return;
    const Type type = network_.type(node.output(0));
    graph::Node made{op_of(node), node.op_type(), call(), edges(inputs_of(node)),
                     is_real(type) || type == 0};
    if (made.is_real && keeps_channels(network_, node)) {
      made.op = Op::copy;
      made.inputs.resize(1);
      made.inputs[0].is_swapped = node.op_type() == "Transpose";
    } else if (node.op_type() == "Gather" && constant_shape(node.input(0)).size() == 2 &&
               integer(node, "axis", 0) == 0) {
      made.op = Op::lookup;
      made.inputs[0] = parameter({node.input(0), false, node.output(0), node.input(1)},
                                 constant_shape(node.input(0)));
      embeddings_.insert(node.output(0));
    } else if (made.is_real && is_one_of(node, {"Add", "Mul"})) {
      for (const int place : {0, 1}) note_constant(node, place, made);
    }
    const NodeId id = add_node(std::move(made));
    for (const std::string& output : node.output()) sources_[output] = id;
  }

  // LayerScale's gains, or the positions that an exporter has looked up for a fixed length.
  void note_constant(const Node& node, int place, graph::Node& made) {
    const std::string& name = node.input(place);
    const Shape shape = constant_shape(name);
    const Shape& whole = network_.shape(node.output(0));
    const bool follows_lookup = embeddings_.contains(node.input(1 - place));
    if (follows_lookup) embeddings_.insert(node.output(0));
    if (shape.empty() || shape.back() == 1 || shape.back() != whole.back()) return;
    const Index width = shape.back();
    if (node.op_type() == "Mul" && is_vector(name, width)) {
      made.inputs[place] = parameter({name, false, node.output(0)}, {width});
    } else if (node.op_type() == "Add" && follows_lookup) {
      const Edge table = parameter({name, false, name}, {element_count(shape) / width, width});
      Edge indices;
      indices.source = table.source;
      indices.element = graph::Element::index;
      made.inputs[place].source = add_node({Op::lookup, "Gather", call(), {table, indices}});
    }
  }

  // MatMul or Gemm with a constant matrix. ONNX Runtime's Attention starts with one too.
  bool add_linear(const Node& node) {
    const bool attends = node.op_type() == "Attention" && node.domain() == "com.microsoft";
    const bool is_gemm = node.op_type() == "Gemm" && integer(node, "transA", 0) == 0 &&
                         real(node, "alpha", 1) == 1 && real(node, "beta", 1) == 1;
    if (!(attends || is_gemm || node.op_type() == "MatMul")) return false;
    Slot weight{node.input(1), integer(node, "transB", 0) == 0, node.output(0), node.input(0)};
    for (const Node* turn; (turn = wiring_.writer(weight.constant, "Transpose")) != nullptr;) {
      const auto* order = attribute(*turn, "perm");
      weight.constant = turn->input(0);
      weight.is_transposed ^= order == nullptr || order->ints_size() == 0 || order->ints(0) == 1;
    }
    Shape shape = constant_shape(weight.constant);
    if (shape.size() != 2) return false;
    if (weight.is_transposed) std::swap(shape[0], shape[1]);

    std::string bias = input_at(node, 2);
    if (!bias.empty() && !is_vector(bias, shape[0])) return false;
    const Node* sum = bias.empty() && !attends ? wiring_.only_reader(node.output(0)) : nullptr;
    if (sum != nullptr && sum->op_type() == "Add" &&
        is_vector(other_input(*sum, node.output(0)), shape[0]) &&
        network_.shape(sum->output(0)) == network_.shape(node.output(0))) {
      bias = other_input(*sum, node.output(0));
      weight.bias_node = sum->output(0);
    }
    const std::string result = weight.bias_node.empty() ? node.output(0) : weight.bias_node;
    std::vector<Edge> inputs{edge(node.input(0)), parameter(std::move(weight), shape)};
    if (!bias.empty()) inputs.push_back(parameter({bias}, {shape[0]}));
    sources_[result] =
        add_node({Op::linear, node.op_type(), call(), std::move(inputs), true, true});
    if (attends) {
      const NodeId id = add_node({Op::attention, node.op_type(), call(), {edge(result)}});
      for (const std::string& output : node.output()) sources_[output] = id;
    }
    return true;
  }

  const Network& network_;
  const Wiring wiring_;
  std::map<std::string, NormSite*> norms_;  // by their outputs
  graph::Graph graph_;
  std::vector<Slot> slots_;
  std::map<std::string, NodeId> sources_;
  std::set<std::string> embeddings_;  // lookups, and sums of them
};

}  // namespace

bool keeps_channels(const Network& network, const Node& node) {
  if (node.op_type() == "Transpose") {
    const auto* order = attribute(node, "perm");
    return order != nullptr && std::ranges::equal(order->ints(), Shape{1, 0, 2});
  }
  if (!is_one_of(node, {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"})) return false;
  const Shape& before = network.shape(node.input(0));
  const Shape& after = network.shape(node.output(0));
  return !before.empty() && !after.empty() && before.back() == after.back();
}

Recording record(const Network& network, std::vector<NormSite>& norms) {
  Recording recording = Recorder(network, norms).record();
  for (const graph::NormRole& found : graph::find_roles(recording.graph).norms) {
    NormSite& site = *std::ranges::find(norms, found.module,
                                        [](const NormSite& each) { return each.norm.module; });
    site.role = dyt_role_name(static_cast<dyt_role>(found.role));
    site.norm.needs_stream = graph::lies_on_a_stream(found.role);
  }
  return recording;
}

}  // namespace dyt::onnx
