// The examples of one input, which are read as they are asked for.
#pragma once

#include <filesystem>
#include <functional>

#include "dyt/onnx.hpp"
#include "onnx/tensor.hpp"

namespace dyt::onnx {

struct Array {
  std::vector<std::filesystem::path> files;
  Type type = kFloat;
  Index count = 0;
  Shape shape;  // of one example
  std::function<Tensor(Index)> read;
  std::function<std::size_t(Index)> hash;  // equal for equal examples
};

Array open_npy(const std::filesystem::path& file);

// All pictures under the folder. `shape` is one example's, with -1 for a size that is open.
Array open_pictures(const Data& data, Shape shape);

}  // namespace dyt::onnx
