// Reads and writes ONNX files.
#pragma once

#include <filesystem>
#include <functional>
#include <ostream>
#include <vector>

#include "onnx/network.hpp"

namespace dyt::onnx {

namespace fs = std::filesystem;

struct File {
  Network network;
  std::vector<fs::path> parts;  // the file itself, and those with its external data
  Index bytes = 0;
};

// The weights are all in memory afterwards, and the model's own functions are inlined.
File load(const fs::path& path);

// Throws, with the node's name, if it is quantised, or computes in another type than float32.
void require_float32(const Network& network);

// Calls `use` with the whole model, whose initialisers are only lent to it.
void with_model(const Network& network, const std::function<void(proto::ModelProto&)>& use);

// Returns the file's size.
Index save(const Network& network, const fs::path& path);

}  // namespace dyt::onnx
