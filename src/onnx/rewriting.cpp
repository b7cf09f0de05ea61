#include "onnx/rewriting.hpp"

#include <algorithm>

namespace dyt::onnx {
namespace {

using converter::Affine;
using converter::CarriedStream;
using converter::Dyt;

// What the converter has said of one norm.
struct Place {
  const CarriedStream* carried = nullptr;
  bool is_first = false;
  const Affine* exit = nullptr;
  // If only these linear layers read it, they take in its weight and bias.
  const std::vector<graph::Reader>* readers = nullptr;
};

std::map<graph::ModuleId, Place> places_of(const converter::Conversion& result) {
  std::map<graph::ModuleId, Place> places;
  for (const graph::Stream& stream : result.streams) {
    for (const graph::Stage& stage : stream.stages) {
      for (const graph::StreamNorm& norm : stage.norms) {
        if (!stream.is_post_norm && !norm.readers.empty())
          places[norm.module].readers = &norm.readers;
      }
    }
  }
  for (const CarriedStream& carried : result.carried) {
    const std::vector<graph::Stage>& stages = carried.stream.stages;
    for (const graph::Stage& stage : stages) {
      for (const graph::StreamNorm& norm : stage.norms) places[norm.module].carried = &carried;
    }
    places[stages.front().norms.front().module].is_first = true;
    if (carried.exit) places[stages.back().norms.back().module].exit = &*carried.exit;
  }
  return places;
}

// Adds the squash, and leaves in `layer` the weight and bias that must follow it.
//
// With a shift the tanh's output lies near 1, where 16 bits are coarse. w * tanh(u) + b equals
// -2w * sigmoid(-2u) + (b + w), and that sigmoid is near 0.
std::string add_squash(Editor& editor, const std::string& x, Dyt& layer) {
  if (layer.shift == 0)
    return editor.add("Tanh", {editor.add("Mul", {x, editor.constant(layer.alpha)})});
  converter::add_scaled(layer.bias, layer.weight, 1);
  converter::scale(layer.weight, -2);
  const std::string scaled = editor.add("Mul", {x, editor.constant(-2 * layer.alpha)});
  return editor.add("Sigmoid", {editor.add("Add", {scaled, editor.constant(-2 * layer.shift)})});
}

// `map` is given factor * (the layer's output), and will be given factor * (its squash).
void fold(Affine& map, const Dyt& layer, double factor) {
  for (Index i = 0; i < map.weight.rows(); ++i) {
    double sum = 0;
    for (Index c = 0; c < map.weight.columns(); ++c) {
      sum += double{map.weight[i][c]} * layer.bias[c];
      map.weight[i][c] *= layer.weight[c];
    }
    map.bias[i] += static_cast<float>(factor * sum);
  }
}

// Where only a class token is read, the exit need not be applied to the others.
const Node* token_picker(const Subject& subject, const Wiring& wiring, const NormSite& site) {
  const Node* reader = wiring.only_reader(site.output);
  if (reader == nullptr || reader->op_type() != "Gather" || reader->input(0) != site.output)
    return nullptr;
  const Index axis = integer(*reader, "axis", 0);
  return axis >= 0 && axis + 1 < std::ssize(subject.network.shape(site.output)) ? reader : nullptr;
}

void add_exit(Editor& editor, const std::string& y, const Affine& exit) {
  const std::string product = editor.map(editor.take_output(y), exit.weight);
  editor.add("Add", {product, editor.constant(exit.bias)});
  editor.last().set_output(0, y);
}

}  // namespace

Network rewritten(const Subject& subject, const converter::Conversion& result, Written written) {
  Network network = subject.network;
  Editor editor(network);
  const Wiring wiring(subject.network);
  std::map<graph::ModuleId, Place> places = places_of(result);
  for (const NormSite& site : subject.norms.found) {
    const Place& place = places[site.norm.module];
    const bool is_post_norm = place.carried != nullptr && place.carried->stream.is_post_norm;
    editor.work_on(site.name);
    const auto fitted = result.layers.find(site.norm.module);
    if (fitted ==
        result.layers.end()) {  // Written afresh, since it may be in a runtime's own form.
      editor.norm(
          place.carried == nullptr ? site.input : editor.map(site.input, place.carried->decode),
          site.norm);
      editor.last_writes(site.output);
      continue;
    }
    Dyt layer = fitted->second;
    const bool enters = is_post_norm && place.is_first;
    const std::string squashed = add_squash(
        editor, enters ? entered(editor, subject, *place.carried, site.input) : site.input, layer);
    if (place.readers != nullptr) {
      for (const graph::Reader& reader : *place.readers)
        fold(written.layers.at(reader.linear.weight), layer, reader.factor);
    } else if (place.exit == nullptr) {
      editor.add("Add", {editor.add("Mul", {squashed, editor.constant(layer.weight)}),
                         editor.constant(layer.bias)});
    }
    editor.last_writes(site.output);
    if (place.exit != nullptr) {
      Affine exit{place.exit->weight.copy(), place.exit->bias};
      fold(exit, layer, 1);
      const Node* picker = token_picker(subject, wiring, site);
      add_exit(editor, picker == nullptr ? site.output : picker->output(0), exit);
    }
  }

  const std::vector<Slot>& slots = subject.recording.slots;
  while (!written.layers.empty()) {  // Each is freed as soon as the network has it.
    const auto layer = written.layers.extract(written.layers.begin());
    set_layer(editor, slots[layer.key()], layer.mapped());
  }
  for (const auto& [parameter, gains] : written.gains) {
    const std::string values = editor.constant(gains);
    std::ranges::replace(*editor.writer_of(slots[parameter].node).mutable_input(),
                         slots[parameter].constant, values);
  }
  for (const CarriedStream& carried : result.carried) {
    if (!carried.stream.is_post_norm) add_offsets(editor, subject, carried);
  }
  network.tidy();
  return network;
}

}  // namespace dyt::onnx
