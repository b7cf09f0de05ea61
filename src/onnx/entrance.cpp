// The operators that give each token of a carried stream its offset.
#include <algorithm>

#include "onnx/rewriting.hpp"

namespace dyt::onnx {
namespace {

using converter::CarriedStream;
using converter::Slope;

// A token with a smaller sigma than the steepest slope serves gets about that slope.
constexpr float kLeastRatio = 1.04F;

// `ratio` is sigma times the steepest slope. See dyt_carrier_offsets.
std::string offset_for(Editor& editor, const std::string& ratio, const Slope& slope) {
  const std::string served = editor.add("Max", {ratio, editor.constant(kLeastRatio)});
  // acosh(sqrt(ratio)), in operators that every runtime has
  const std::string less = editor.add("Sqrt", {editor.add("Sub", {served, editor.constant(1.0F)})});
  const std::string point =
      editor.add("Log", {editor.add("Add", {editor.add("Sqrt", {served}), less})});
  return editor.add("Div", {editor.add("Sub", {point, editor.constant(slope.shift)}),
                            editor.constant(slope.alpha)});
}

std::string measured_ratio(Editor& editor, const std::string& centred, double eps,
                           const Slope& slope) {
  return editor.add("Mul", {editor.sigma(centred, eps), editor.constant(slope.alpha * slope.gain)});
}

bool broadcasts_to(const Shape& own, const Shape& whole) {
  const auto fits = [](Index ours, Index theirs) { return ours == theirs || ours == 1; };
  return own.size() <= whole.size() && std::equal(own.rbegin(), own.rend(), whole.rbegin(), fits);
}

// Each table gets a twin with one number a row. Empty if their sum would not line up with x.
std::string looked_up_ratio(Editor& editor, const Subject& subject, const CarriedStream& carried,
                            const Shape& x) {
  const float steepest = carried.entrance.alpha * carried.entrance.gain;
  std::string sum;
  for (std::size_t t = 0; t < carried.squares.size(); ++t) {
    const Slot& slot = subject.recording.slots[carried.stream.tables[t].weight];
    if (!broadcasts_to(subject.network.shape(slot.node), x)) return "";
    const Matrix squares = Matrix::of_row(carried.squares[t]);
    squares.scale(steepest * steepest);
    Shape shape = subject.network.shape(slot.constant);
    shape.back() = 1;
    std::string term = editor.constant(Tensor::sharing(squares, shape));
    if (!slot.operand.empty()) term = editor.add("Gather", {term, slot.operand});
    sum = sum.empty() ? term : editor.add("Add", {sum, term});
  }
  return sum.empty() ? sum : editor.add("Sqrt", {editor.add("Max", {sum, editor.constant(0.0F)})});
}

// The value that the norm and the next sum both read, before any reshaping.
std::string stream_at(const Subject& subject, const NormSite& site) {
  const Wiring wiring(subject.network);
  std::string value = site.input;
  for (const Node* node;
       (node = wiring.writer(value)) != nullptr && keeps_channels(subject.network, *node);) {
    value = node->input(0);
  }
  return value;
}

}  // namespace

std::string entered(Editor& editor, const Subject& subject, const CarriedStream& carried,
                    const std::string& x) {
  std::string ratio = looked_up_ratio(editor, subject, carried, subject.network.shape(x));
  if (ratio.empty()) {
    ratio = measured_ratio(editor, carried.is_centred ? editor.centred(x) : x, carried.eps,
                           carried.entrance);
  }
  const std::string offset = offset_for(editor, ratio, carried.entrance);
  return editor.add("Add",
                    {carried.stream.is_post_norm ? x : editor.map(x, carried.encode), offset});
}

void add_offsets(Editor& editor, const Subject& subject, const CarriedStream& carried) {
  const auto replace_stream = [&](graph::ModuleId norm, const auto& make) {
    const NormSite& site = subject.site(norm);
    const std::string x = stream_at(subject, site);
    const std::size_t earlier_nodes = editor.network.nodes.size();
    editor.work_on(site.name);
    editor.redirect_readers(x, make(x, site), earlier_nodes);
  };
  replace_stream(
      carried.stream.stages[0].norms[0].module,
      [&](const std::string& x, const NormSite&) { return entered(editor, subject, carried, x); });
  for (const auto& kept : carried.kept) {
    replace_stream(kept.first, [&](const std::string& x, const NormSite& site) {
      const std::string signal = editor.centred(x);
      const std::string ratio =
          measured_ratio(editor, editor.map(signal, carried.decode), site.norm.eps, kept.second);
      return editor.add("Add", {signal, offset_for(editor, ratio, kept.second)});
    });
  }
}

}  // namespace dyt::onnx
