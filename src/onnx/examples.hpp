// The user's examples, as batches that fit a model's inputs.
#pragma once

#include <span>
#include <vector>

#include "convert/data.hpp"
#include "onnx/arrays.hpp"
#include "onnx/network.hpp"

namespace dyt::onnx {

// Which tokens of a batch are no padding.
struct Mask {
  Index length = 0;                // 0 if the examples have no such axis
  std::vector<std::uint8_t> real;  // rows x length

  [[nodiscard]] bool at(Index row, Index token) const { return real[row * length + token] != 0; }
};

struct Batch {
  Values inputs;
  Index rows = 0;
  Index examples = 0;  // Any rows after them only fill a batch of a fixed size.
  Mask tokens;
  Mask decoder_tokens;
};

// A batch that is made when it is needed, so that the data is never all in memory.
using LazyBatch = std::function<Batch()>;

struct Split {
  std::vector<Index> fitted, validation, held_out;
};

class Examples {
 public:
  // They suit all of these networks.
  Examples(const std::vector<const Network*>& networks, const Data& data);

  // Equal examples count once. The order depends only on their values.
  [[nodiscard]] std::vector<Index> all() const;
  [[nodiscard]] Split split() const;
  [[nodiscard]] std::string fingerprint() const;
  [[nodiscard]] std::vector<std::filesystem::path> files() const;

  // The name of the input with token ids, or empty.
  [[nodiscard]] const std::string& ids_input() const { return ids_; }
  // Those of the tokens that are not padding.
  [[nodiscard]] std::vector<std::int64_t> ids_of(Index example) const;
  // The texts' length with their padding, and whether the model takes no other.
  [[nodiscard]] Index length() const { return length_; }
  [[nodiscard]] bool has_fixed_length() const { return has_fixed_length_; }
  // Whether a batch can be made from token ids alone.
  [[nodiscard]] bool are_plain_texts() const;

  [[nodiscard]] Batch batch(std::span<const Index> examples) const;
  // Texts of about one length go together. These must not outlive the Examples.
  [[nodiscard]] std::vector<LazyBatch> batches(std::vector<Index> examples, Index tokens) const;
  [[nodiscard]] std::vector<LazyBatch> batches(const converter::Texts& texts) const;

 private:
  struct Input {
    Type type = 0;
    Shape shape;  // with -1 for a size that is open
    Array array;  // empty for an input that is made up
  };

  void declare(const proto::ValueInfoProto& value);
  void open(const Data& data);
  void check(const std::string& name, const Input& input) const;
  [[nodiscard]] bool can_make_up(const std::string& name) const;
  [[nodiscard]] Mask mask_of(const Values& inputs, const std::string& prefix) const;
  [[nodiscard]] Batch complete(Values given, Index examples) const;
  [[nodiscard]] Tensor made_up(const std::string& name, const Batch& batch) const;

  std::map<std::string, Input> inputs_;
  std::string ids_;
  Index length_ = 0;
  bool has_fixed_length_ = false;
  Index fixed_rows_ = 0;  // 0 if the model takes any number
  std::map<std::size_t, Index> by_hash_;
};

}  // namespace dyt::onnx
