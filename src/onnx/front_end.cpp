#include "onnx/front_end.hpp"

#include <algorithm>

#include "convert/data.hpp"
#include "onnx/passes.hpp"
#include "onnx/rewriting.hpp"

namespace dyt::onnx {
namespace {

class FrontEnd final : public converter::Model {
 public:
  FrontEnd(const Subject& subject, converter::Algebra& algebra)
      : subject_(subject), algebra_(algebra) {
    for (const NormSite& site : subject.norms.found) norms_.push_back(site.norm);
  }

  [[nodiscard]] const graph::Graph& graph() const override { return subject_.recording.graph; }
  [[nodiscard]] const std::vector<converter::Norm>& norms() const override { return norms_; }

  std::unique_ptr<converter::Passes> start(converter::Batches which,
                                           const std::vector<graph::Stream>& streams) override {
    return std::make_unique<Passes>(subject_, algebra_,
                                    which == converter::Batches::few ? few : batches, streams);
  }

  void read(graph::ParameterId parameter, const Matrix& values) override {
    const Slot& slot = subject_.recording.slots[parameter];
    const Tensor stored = subject_.network.constant(slot.constant).value();
    const Matrix copy = slot.is_transposed ? Matrix(values.columns(), values.rows()) : values;
    for (Index i = 0; i < copy.rows(); ++i) {
      std::copy_n(&stored.as<float>()[i * copy.columns()], copy.columns(), copy[i].begin());
    }
    if (slot.is_transposed) values.assign(copy.transposed());
  }

  void write(graph::ParameterId parameter, const Matrix& values) override {
    written.gains[parameter] = {values[0].begin(), values[0].end()};
  }
  void write(const graph::Linear& layer, const converter::Affine& values) override {
    written.layers[layer.weight] = values;
  }

  std::vector<LazyBatch> batches, few;
  Written written;

 private:
  const Subject& subject_;
  converter::Algebra& algebra_;
  std::vector<converter::Norm> norms_;
};

// The rows of the table that the token ids are looked up in, and of the longest other one.
std::pair<Index, Index> table_sizes(const Subject& subject, const graph::Stream& stream) {
  Shape sizes;
  for (const graph::Table& table : stream.tables) sizes.push_back(table.rows);
  const Wiring wiring(subject.network);
  const auto is_of_ids = [&](const graph::Table& table) {
    std::string indices = subject.recording.slots[table.weight].operand;
    for (const Node* node;
         (node = wiring.writer(indices)) != nullptr && is_one_of(*node, {"Reshape", "Cast"});) {
      indices = node->input(0);
    }
    return indices == subject.examples.ids_input();
  };
  const auto words =
      sizes.begin() + (std::ranges::find_if(stream.tables, is_of_ids) - stream.tables.begin());
  if (words == sizes.end() || !subject.examples.are_plain_texts()) return {0, 0};
  const Index vocabulary = std::exchange(*words, 0);
  return {vocabulary, subject.examples.has_fixed_length() ? 0 : std::ranges::max(sizes)};
}

void add_more_text(const Subject& subject, const graph::Stream& stream,
                   const std::vector<Index>& examples, FrontEnd& model) {
  const Index vocabulary = table_sizes(subject, stream).first;
  if (vocabulary == 0) return;
  std::vector<std::int64_t> tokens;
  Index longest = 0;
  for (const Index example : examples) {
    const std::vector<std::int64_t> ids = subject.examples.ids_of(example);
    tokens.insert(tokens.end(), ids.begin(), ids.end());
    longest = std::max(longest, std::ssize(ids));
  }
  const Index most = std::max(position_limit(subject),
                              subject.examples.has_fixed_length() ? subject.examples.length() : 0);
  for (const converter::Texts& texts : converter::more_texts(tokens, longest, vocabulary, most)) {
    for (const LazyBatch& batch : subject.examples.batches(texts)) {
      model.batches.push_back(batch);
      if (texts.is_among_few) model.few.push_back(batch);
    }
  }
}

}  // namespace

Index position_limit(const Subject& subject) {
  std::vector<graph::ModuleId> norms;
  for (const NormSite& site : subject.norms.found) norms.push_back(site.norm.module);
  const std::vector<graph::Stream> streams =
      graph::find_streams(subject.recording.graph, norms).streams;
  if (streams.size() != 1 || !converter::is_running_text(streams[0])) return 0;
  // Some models count their positions from 2, and their tables are that much longer.
  constexpr Index step = 8;
  return table_sizes(subject, streams[0]).second / step * step;
}

Converted fit(const Subject& subject, const std::vector<Index>& examples,
              const converter::Options& options, converter::Algebra& algebra, Index most_batches) {
  FrontEnd model(subject, algebra);
  const std::vector<graph::Stream> streams = converter::plan(model.graph(), model.norms(), options);
  const Index width = subject.width();

  // Pictures differ far more than their tokens do, so they are taken for as long as they fit.
  const bool is_text = subject.examples.are_plain_texts();
  Index wanted = converter::most_tokens(width);
  if (is_text) wanted = std::min(wanted, converter::tokens_wanted(streams, options.method));
  wanted = std::min(wanted, most_batches * kTokensABatch);
  std::vector<Index> chosen;
  Index tokens = 0;
  for (auto example = examples.begin(); example != examples.end() && tokens < wanted; ++example) {
    chosen.push_back(*example);
    tokens += subject.tokens_of(*example);
  }
  model.batches = subject.examples.batches(chosen, kTokensABatch);
  for (Index i = 0; i < std::ssize(model.batches); i += converter::stride_of_few(tokens, width)) {
    model.few.push_back(model.batches[i]);
  }
  if (options.method == converter::Method::carrier && streams.size() == 1 &&
      converter::is_running_text(streams[0])) {
    add_more_text(subject, streams[0], chosen, model);
  }

  converter::Conversion result = converter::convert(model, algebra, options);
  return {rewritten(subject, result, std::move(model.written)), std::move(result.layers),
          std::ssize(chosen)};
}

}  // namespace dyt::onnx
