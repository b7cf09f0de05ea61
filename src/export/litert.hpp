// Translates a prepared graph of fixed sizes into LiteRT's operators, in float32. The front end
// writes them as a file, and has that quantised.
#pragma once

#include "export/preparation.hpp"

namespace dyt::exporting::litert {

enum class Element : std::uint8_t { float32, int32, boolean };

using TensorId = Index;

struct Tensor {
  std::string name;
  Shape shape;
  Element element;
  std::optional<Constant> values = {};
  std::string node = {};    // of the graph, which it was made for
  std::string source = {};  // if it was only moved: the tensor whose range it must have
  Range limits = {};        // of its range
  bool is_wide = false;     // Its operator needs 16 bits.
};

struct Operator {
  std::string name;
  std::vector<TensorId> inputs;
  TensorId output;
  Attributes options;
};

struct Model {
  std::vector<Tensor> tensors;
  std::vector<Operator> operators;
  std::vector<std::pair<std::string, TensorId>> inputs, outputs;
  std::map<std::string, Axes> input_orders;  // by which to transpose the graph's inputs
};

// Throws std::invalid_argument if a size varies, or an operator has no form.
Model translate(Graph& graph, const Preparation& preparation);

}  // namespace dyt::exporting::litert
