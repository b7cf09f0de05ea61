#include "onnx/editor.hpp"
#include "onnx/refusal.hpp"
#include "onnx/simplify.hpp"

namespace dyt::onnx {
namespace {

constexpr float kDefaultEpsilon = 1e-12F;  // of the fused operators

// Has the last node write one of the fused node's outputs, if it has that. Returns its output.
std::string hand_over(Editor& editor, const Node& fused, int place) {
  if (place < fused.output_size() && !fused.output(place).empty()) {
    editor.last_writes(fused.output(place));
  }
  return editor.last().output(0);
}

void add_norm(Editor& editor, const Node& fused, const std::string& op, Names inputs) {
  std::erase(inputs, "");
  editor.add(op, inputs);
  editor.set_attribute("epsilon", real(fused, "epsilon", kDefaultEpsilon));
  editor.set_attribute("axis", Index{-1});
  editor.last().set_name(name_of(fused));
  hand_over(editor, fused, 0);
}

// Its inputs are x, the shortcut, the weight, the norm's bias if it is centred, and x's bias.
void split_skip_norm(Editor& editor, const Node& fused) {
  const bool is_centred = fused.op_type() == "SkipLayerNormalization";
  std::string x = input_at(fused, 0), shortcut = input_at(fused, 1);
  if (const std::string bias = input_at(fused, is_centred ? 4 : 3); !bias.empty()) {
    // The bias is that of the linear layer, which some files have second.
    const Wiring wiring(editor.network);
    if (wiring.writer(x, "MatMul") == nullptr) std::swap(x, shortcut);
    x = editor.add("Add", {x, bias});
  }
  editor.add("Add", {x, shortcut});
  add_norm(editor, fused, is_centred ? "LayerNormalization" : "SimplifiedLayerNormalization",
           {hand_over(editor, fused, 3), input_at(fused, 2), is_centred ? input_at(fused, 3) : ""});
}

void split_embedding_norm(Editor& editor, const Node& fused) {
  enum Input { ids, types, words, positions, segments, weight, bias, mask, position_ids };
  const auto at = [&](Input place) { return input_at(fused, place); };
  const auto scalar = [&](Index value) {
    const Tensor tensor = Tensor::zeros(kInt64, {});
    tensor.as<Index>()[0] = value;
    return editor.constant(tensor);
  };
  std::string places = at(position_ids);
  if (places.empty()) {
    const std::string length = editor.add("Gather", {editor.add("Shape", {at(ids)}), scalar(1)});
    places = editor.add("Range", {scalar(0), length, scalar(1)});
  }
  std::string sum = editor.add("Gather", {at(words), at(ids)});
  if (!at(types).empty()) {
    sum = editor.add("Add", {sum, editor.add("Gather", {at(segments), at(types)})});
  }
  editor.add("Add", {sum, editor.add("Gather", {at(positions), places})});
  add_norm(editor, fused, "LayerNormalization",
           {hand_over(editor, fused, 2), at(weight), at(bias)});
  if (!at(mask).empty()) {  // Its second output counts each example's real tokens.
    editor.reduce_channels("ReduceSum", at(mask));
    editor.set_attribute("keepdims", Index{0});
    hand_over(editor, fused, 1);
  }
}

void split_activation(Editor& editor, const Node& fused) {
  const std::string sum = editor.add("Add", {input_at(fused, 0), input_at(fused, 1)});
  editor.add(fused.op_type() == "BiasGelu" ? "Gelu" : "FastGelu", {sum});
  editor.last().set_domain(fused.domain());
  hand_over(editor, fused, 0);
}

}  // namespace

void split_fused_operators(Network& network) {
  Editor editor(network);
  for (const Node& node : std::vector(network.nodes)) {
    if (node.domain() != "com.microsoft") continue;
    editor.work_on(name_of(node));
    if (is_one_of(node, {"SkipLayerNormalization", "SkipSimplifiedLayerNormalization"})) {
      split_skip_norm(editor, node);
    } else if (node.op_type() == "EmbedLayerNormalization") {
      split_embedding_norm(editor, node);
    } else if (is_one_of(node, {"BiasGelu", "FastGelu"}) && !input_at(node, 1).empty()) {
      split_activation(editor, node);
    }
  }
  network.tidy();
  for (const Node& node : network.nodes) {
    if (node.domain() == "com.microsoft" && node.op_type().ends_with("LayerNormalization")) {
      refuse("{} gives more than a norm's output and its input", describe(node));
    }
  }
}

}  // namespace dyt::onnx
