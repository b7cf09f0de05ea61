// A file that is opened to be probed or converted, with its data.
#pragma once

#include "onnx/examples.hpp"
#include "onnx/file.hpp"
#include "onnx/recorder.hpp"

namespace dyt::onnx {

// How many a batch has, unless the model fixes that.
inline constexpr Index kTokensABatch = 768;

struct Subject {
  // Throws if the file has no norm that a DyT can stand for.
  Subject(const fs::path& model, const Data& data);

  [[nodiscard]] const NormSite& site(graph::ModuleId module) const;
  [[nodiscard]] Index width() const;  // of the widest norm
  // How many tokens of that width the example is, at the norm where it is largest.
  [[nodiscard]] Index tokens_of(Index example) const;

  File file;
  Examples examples;
  Network network;  // simplified, and traced
  Batch traced;
  NormSites norms;
  Recording recording;
  bool is_read_at_first_token = false;
};

}  // namespace dyt::onnx
