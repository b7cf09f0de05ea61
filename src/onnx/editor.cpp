#include "onnx/editor.hpp"

#include <algorithm>

#include "onnx/refusal.hpp"

namespace dyt::onnx {
namespace {

// The first opsets with each of these.
constexpr int kLayerNormalization = 17, kRmsNormalization = 23;
constexpr int kAxesOfASum = 13, kAxesOfAMean = 18;  // as an input

}  // namespace

Editor::Editor(Network& edited) : network(edited) {
  for (const auto& [name, values] : network.constants) names_.insert(name);
  for (const auto* input : network.inputs()) names_.insert(input->name());
  for (const Node& node : network.nodes) {
    names_.insert(node.name());
    names_.insert(node.output().begin(), node.output().end());
  }
}

std::string Editor::new_name(std::string_view hint) {
  std::string name = fmt::format("{}/dyt/{}", prefix_, hint);
  for (int number = 1; !names_.insert(name).second; ++number) {
    name = fmt::format("{}/dyt/{}_{}", prefix_, hint, number);
  }
  return name;
}

std::string Editor::constant(const Tensor& values) {
  std::string name = new_name("constant");
  network.set_constant(name, values);
  return name;
}

std::string Editor::constant(converter::ConstRow values) {
  return constant(Tensor::sharing(Matrix::of_row(values), {std::ssize(values)}));
}

std::string Editor::constant(float value) {
  return constant(Tensor::sharing(Matrix::of_row({&value, 1}), {}));
}

std::string Editor::indices(const Shape& values) {
  const Tensor tensor = Tensor::zeros(kInt64, {std::ssize(values)});
  std::ranges::copy(values, tensor.as<Index>().begin());
  return constant(tensor);
}

std::string Editor::add(const std::string& op, const Names& inputs) {
  Node node;
  node.set_op_type(op);
  node.set_name(new_name(op));
  node.mutable_input()->Add(inputs.begin(), inputs.end());
  node.add_output(node.name());
  network.nodes.push_back(std::move(node));
  return last().output(0);
}

void Editor::set_attribute(const std::string& name, Index value) {
  proto::AttributeProto& added = *last().add_attribute();
  added.set_name(name);
  added.set_type(proto::AttributeProto::INT);
  added.set_i(value);
}

void Editor::set_attribute(const std::string& name, float value) {
  proto::AttributeProto& added = *last().add_attribute();
  added.set_name(name);
  added.set_type(proto::AttributeProto::FLOAT);
  added.set_f(value);
}

std::string Editor::map(const std::string& x, const Matrix& weight) {
  const Shape shape{weight.columns(), weight.rows()};
  return add("MatMul", {x, constant(Tensor::sharing(weight.transposed(), shape))});
}

std::string Editor::reduce_channels(const std::string& op, const std::string& x) {
  if (network.opset >= (op == "ReduceSum" ? kAxesOfASum : kAxesOfAMean)) {
    return add(op, {x, indices({-1})});
  }
  std::string result = add(op, {x});
  proto::AttributeProto& axes = *last().add_attribute();
  axes.set_name("axes");
  axes.set_type(proto::AttributeProto::INTS);
  axes.add_ints(-1);
  return result;
}

std::string Editor::centred(const std::string& x) {
  return add("Sub", {x, reduce_channels("ReduceMean", x)});
}

std::string Editor::sigma(const std::string& x, double eps) {
  const std::string variance = reduce_channels("ReduceMean", add("Pow", {x, constant(2.0F)}));
  return add("Sqrt", {add("Add", {variance, constant(static_cast<float>(eps))})});
}

std::string Editor::norm(const std::string& x, const converter::Norm& norm) {
  const std::string weight = constant(norm.weight);
  const std::string bias = constant(norm.bias);
  std::string y;
  if (network.opset >= (norm.is_centred ? kLayerNormalization : kRmsNormalization)) {
    y = norm.is_centred ? add("LayerNormalization", {x, weight, bias})
                        : add("RMSNormalization", {x, weight});
    set_attribute("epsilon", static_cast<float>(norm.eps));
    if (norm.is_centred) return y;
  } else {
    const std::string signal = norm.is_centred ? centred(x) : x;
    y = add("Mul", {add("Div", {signal, sigma(signal, norm.eps)}), weight});
  }
  return norm.is_centred || converter::mean_square(norm.bias) > 0 ? add("Add", {y, bias}) : y;
}

Node& Editor::writer_of(const std::string& value) {
  const auto found = std::ranges::find_if(network.nodes, [&](const Node& node) {
    return std::ranges::find(node.output(), value) != node.output().end();
  });
  if (found == network.nodes.end()) throw std::logic_error("no node writes " + value);
  return *found;
}

std::string Editor::take_output(const std::string& value) {
  return *std::ranges::find(*writer_of(value).mutable_output(), value) = new_name("before");
}

void Editor::last_writes(const std::string& value) {
  take_output(value);
  last().set_output(0, value);
}

void Editor::redirect_readers(const std::string& from, const std::string& to, std::size_t end) {
  for (std::size_t place = 0; place < end; ++place) {
    std::ranges::replace(*network.nodes[place].mutable_input(), from, to);
  }
}

}  // namespace dyt::onnx
