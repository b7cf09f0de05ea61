#include <algorithm>

#include "onnx/rewriting.hpp"

namespace dyt::onnx {
namespace {

// The neurons of a feed-forward block may pass through a Reshape that spells their number out.
void widen_neurons(Editor& editor, const std::string& last, Index width) {
  std::set<std::string> neurons;
  for (Names pending{last}; !pending.empty();) {
    const std::string value = pending.back();
    pending.pop_back();
    if (editor.network.constants.contains(value) || !neurons.insert(value).second) continue;
    const Node node = editor.writer_of(value);
    if (is_one_of(node, {"MatMul", "Gemm"})) continue;
    const int count = is_one_of(node, {"Reshape", "Squeeze", "Unsqueeze"}) ? 1 : node.input_size();
    pending.insert(pending.end(), node.input().begin(), node.input().begin() + count);
    if (node.op_type() != "Reshape") continue;
    std::string shape;
    if (const std::optional<Tensor> known = editor.network.constant(node.input(1))) {
      Shape sizes(known->as<Index>().begin(), known->as<Index>().end());
      sizes.back() = width;
      shape = editor.indices(sizes);
    } else {
      const std::string tokens =
          editor.add("Slice", {node.input(1), editor.indices({0}), editor.indices({-1})});
      shape = editor.add("Concat", {tokens, editor.indices({width})});
      editor.set_attribute("axis", Index{0});
    }
    editor.writer_of(value).set_input(1, shape);
  }
  for (proto::ValueInfoProto& each : *editor.network.header.mutable_graph()->mutable_value_info()) {
    if (!neurons.contains(each.name()) || each.type().tensor_type().shape().dim().empty()) continue;
    auto& sizes = *each.mutable_type()->mutable_tensor_type()->mutable_shape()->mutable_dim();
    sizes.rbegin()->set_dim_value(width);
  }
}

}  // namespace

void set_layer(Editor& editor, const Slot& slot, const converter::Affine& layer) {
  editor.work_on(name_of(editor.writer_of(slot.node)));
  const Matrix stored = integer(editor.writer_of(slot.node), "transB", 0) == 0
                            ? layer.weight.transposed()
                            : layer.weight.copy();
  const std::string weight =
      editor.constant(Tensor::sharing(stored, {stored.rows(), stored.columns()}));
  const std::string bias = editor.constant(layer.bias);
  editor.writer_of(slot.node).set_input(1, weight);
  if (!slot.bias_node.empty()) {
    Node& sum = editor.writer_of(slot.bias_node);
    sum.set_input(sum.input(0) == slot.node ? 1 : 0, bias);
  } else if (Node& node = editor.writer_of(slot.node); node.op_type() != "MatMul") {
    if (node.input_size() < 3) node.add_input();
    node.set_input(2, bias);
  } else {
    editor.add("Add", {editor.take_output(slot.node), bias});
    editor.last().set_output(0, slot.node);
  }
  if (layer.weight.columns() > editor.network.shape(slot.operand).back()) {
    widen_neurons(editor, slot.operand, layer.weight.columns());
  }
}

}  // namespace dyt::onnx
