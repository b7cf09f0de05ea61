// Puts examples together as a model takes them, with the inputs that the data need not have.
#include <algorithm>
#include <numeric>
#include <random>

#include "onnx/examples.hpp"
#include "onnx/refusal.hpp"

namespace dyt::onnx {
namespace {

// A picture of 224 x 224 has 150,000 values, and makes about 200 tokens.
constexpr Index kValuesAToken = 768;
constexpr Index kMostRows = 256;

// With more rows, which repeat the last.
Tensor filled_to(const Tensor& x, Index rows) {
  if (x.shape[0] == rows) return x;
  Shape shape = x.shape;
  shape[0] = rows;
  Tensor result = Tensor::zeros(x.type, shape);
  const Index size = std::ssize(x.bytes()) / x.shape[0];
  for (Index row = 0; row < rows; ++row) {
    std::ranges::copy(x.bytes().subspan(std::min(row, x.shape[0] - 1) * size, size),
                      &result.bytes()[row * size]);
  }
  return result;
}

// Each row cut to the length, or padded with zeros.
Tensor with_length(const Tensor& x, Index length) {
  Tensor result = Tensor::zeros(x.type, {x.shape[0], length});
  const Index size = size_of(x.type);
  for (Index row = 0; row < x.shape[0]; ++row) {
    std::copy_n(&x.bytes()[row * x.shape[1] * size], std::min(length, x.shape[1]) * size,
                &result.bytes()[row * length * size]);
  }
  return result;
}

}  // namespace

std::vector<std::int64_t> Examples::ids_of(Index example) const {
  const Tensor all = inputs_.at(ids_).array.read(example).to(kInt64);
  const auto found = inputs_.find("attention_mask");
  const bool has_mask = found != inputs_.end() && found->second.array.shape.size() == 1;
  const Tensor mask = has_mask ? found->second.array.read(example).to(kFloat) : Tensor();
  std::vector<std::int64_t> ids;
  for (Index i = 0; i < length_; ++i) {
    if (!has_mask || mask.as<float>().last(length_)[i] != 0) ids.push_back(all.as<Index>()[i]);
  }
  return ids;
}

// A mask also covers any cache, so the tokens are its last ones.
Mask Examples::mask_of(const Values& inputs, const std::string& prefix) const {
  const auto ids = inputs.find(prefix.empty() ? ids_ : prefix + "input_ids");
  const auto given = inputs.find(prefix + "attention_mask");
  const bool has_mask = given != inputs.end() && given->second.shape.size() == 2;
  if (ids == inputs.end() && !has_mask) return {};
  const Shape& shape = (ids == inputs.end() ? given : ids)->second.shape;
  Mask mask{shape.back(), std::vector<std::uint8_t>(element_count(shape), 1)};
  if (!has_mask || given->second.shape[1] < mask.length) return mask;
  const Tensor values = given->second.to(kFloat);
  for (Index i = 0; i < std::ssize(mask.real); ++i) {
    const Index end = (i / mask.length + 1) * values.shape[1];
    mask.real[i] = values.as<float>()[end - mask.length + i % mask.length] != 0 ? 1 : 0;
  }
  return mask;
}

Tensor Examples::made_up(const std::string& name, const Batch& batch) const {
  Shape shape = inputs_.at(name).shape;
  if (name.starts_with(
          "past")) {  // An empty cache: the one open size after the first is its length.
    shape[0] = batch.rows;
    if (std::ranges::count(shape, -1) != 1) {
      refuse("the input {} cannot be an empty cache, so it needs {}.npy", name, name);
    }
    std::ranges::replace(shape, -1, 0);
    return Tensor::zeros(inputs_.at(name).type, shape);
  }
  const Index length = batch.tokens.length;
  Tensor result = Tensor::zeros(kInt64, {shape[0] > 0 ? shape[0] : batch.rows, length});
  for (Index i = 0, seen = 0; i < result.size() && name != "token_type_ids"; ++i) {
    const Index is_real_token = batch.tokens.real[i];
    seen = (i % length == 0 ? 0 : seen) + is_real_token;
    result.as<Index>()[i] = name == "position_ids" ? std::max<Index>(seen - 1, 0) : is_real_token;
  }
  return result;
}

Batch Examples::complete(Values given, Index examples) const {
  Batch batch{{}, std::max(examples, fixed_rows_), examples, {}, {}};
  for (auto& [name, x] : given) x = filled_to(x, batch.rows);
  batch.tokens = mask_of(given, "");
  batch.decoder_tokens = mask_of(given, "decoder_");
  for (const auto& [name, input] : inputs_) {
    batch.inputs[name] = (given.contains(name) ? given[name] : made_up(name, batch)).to(input.type);
  }
  return batch;
}

Batch Examples::batch(std::span<const Index> examples) const {
  Values given;
  for (const auto& [name, input] : inputs_) {
    if (!input.array.read) continue;
    Shape shape = input.array.shape;
    shape.insert(shape.begin(), std::ssize(examples));
    const Tensor& all = given[name] = Tensor::zeros(input.array.type, shape);
    auto end = all.bytes().begin();
    for (const Index example : examples)
      end = std::ranges::copy(input.array.read(example).bytes(), end).out;
    if (!is_real(all.type)) continue;
    const Tensor values = all.to(kFloat);
    if (!std::ranges::all_of(values.as<float>(), [](float x) { return std::isfinite(x); })) {
      refuse("the input {} has a NaN or an infinity", name);
    }
  }
  if (are_plain_texts() && !has_fixed_length_) {  // Padding that all rows have is only work.
    const Mask mask = mask_of(given, "");
    Index length = 1;
    for (Index i = 0; i < std::ssize(mask.real); ++i) {
      if (mask.real[i] != 0) length = std::max(length, i % mask.length + 1);
    }
    for (auto& [name, x] : given) x = with_length(x, length);
  }
  return complete(std::move(given), std::ssize(examples));
}

std::vector<LazyBatch> Examples::batches(std::vector<Index> examples, Index tokens) const {
  Index values = 0;
  for (const auto& [name, input] : inputs_)
    values = std::max(values, element_count(input.array.shape));
  std::map<Index, Index> lengths;
  for (const Index example : examples) {
    lengths[example] = are_plain_texts() ? std::ssize(ids_of(example))
                                         : std::max(length_, values / kValuesAToken + 1);
  }
  std::ranges::stable_sort(examples, std::greater(),
                           [&](Index example) { return lengths[example]; });
  std::vector<LazyBatch> all;
  for (auto first = examples.begin(); first != examples.end();) {
    const Index length = has_fixed_length_ ? length_ : lengths[*first];
    const Index rows =
        fixed_rows_ > 0 ? fixed_rows_ : std::clamp(tokens / length, Index{1}, kMostRows);
    const auto last = first + std::min(rows, examples.end() - first);
    all.emplace_back([this, chosen = std::vector(first, last)] { return batch(chosen); });
    first = last;
  }
  std::shuffle(all.begin(), all.end(), std::mt19937(0));
  return all;
}

// For a fixed length they are padded, so there are fewer: they may take a few times the work.
std::vector<LazyBatch> Examples::batches(const converter::Texts& texts) const {
  constexpr Index most_waste = 4, fewest_rows = 8;
  const Index length = has_fixed_length_ ? length_ : texts.length;
  if (texts.length > length) return {};
  const Index count = std::min(std::ssize(texts.ids) / texts.length,
                               std::max(most_waste * std::ssize(texts.ids) / length, fewest_rows));
  const Index step = fixed_rows_ > 0 ? fixed_rows_ : count;
  std::vector<LazyBatch> all;
  for (Index first = 0; first < count; first += step) {
    const Index rows = std::min(step, count - first);
    const Tensor ids = Tensor::zeros(kInt64, {rows, texts.length});
    const Tensor ones = Tensor::zeros(kInt64, ids.shape);
    std::copy_n(&texts.ids[first * texts.length], ids.size(), ids.as<Index>().begin());
    std::ranges::fill(ones.as<Index>(), 1);
    const Values given{{ids_, with_length(ids, length)},
                       {"attention_mask", with_length(ones, length)}};
    all.emplace_back([this, given, rows] { return complete(given, rows); });
  }
  return all;
}

}  // namespace dyt::onnx
