// An ONNX model in a form that is cheap to copy and to edit.
#pragma once

#include <initializer_list>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "onnx/tensor.hpp"

namespace dyt::onnx {

using Node = proto::NodeProto;
using Names = std::vector<std::string>;
using Constant = std::shared_ptr<const proto::TensorProto>;

// Of a value, on the batch that was traced.
struct Traced {
  Type type = 0;
  Shape shape;
};

struct Network {
  proto::ModelProto header;  // all but the nodes and the initialisers
  std::vector<Node> nodes;
  std::map<std::string, Constant> constants;
  std::map<std::string, Traced> traced;
  int opset = 0;

  // Those that no initialiser fills.
  [[nodiscard]] std::vector<const proto::ValueInfoProto*> inputs() const;
  [[nodiscard]] Names output_names() const;
  // A view of a constant's memory, if it is one, and of plain numbers.
  [[nodiscard]] std::optional<Tensor> constant(const std::string& name) const;
  // If it is a real constant with one element.
  [[nodiscard]] std::optional<double> number(const std::string& name) const;
  [[nodiscard]] const Shape& shape(const std::string& name) const;
  [[nodiscard]] Type type(const std::string& name) const;

  void set_constant(const std::string& name, const Tensor& values);
  // Drops whatever no output needs, and puts each node after those that it reads.
  void tidy();
};

// Who writes and who reads each value. It holds until the network's nodes change.
class Wiring {
 public:
  explicit Wiring(const Network& network);

  [[nodiscard]] const Node* writer(const std::string& value) const;
  // Null unless the writer is this operator.
  [[nodiscard]] const Node* writer(const std::string& value, std::string_view op) const;
  [[nodiscard]] const std::vector<const Node*>& readers(const std::string& value) const;
  // Null unless there is one, and the value is no output of the model.
  [[nodiscard]] const Node* only_reader(const std::string& value) const;
  [[nodiscard]] bool is_output(const std::string& value) const { return outputs_.contains(value); }

  // The nodes that compute `targets` from `known` values, each after those that it reads.
  [[nodiscard]] std::vector<const Node*> needed_for(const Names& targets,
                                                    const std::set<std::string>& known) const;

 private:
  std::map<std::string, const Node*> writers_;
  std::map<std::string, std::vector<const Node*>> readers_;
  std::set<std::string> outputs_;
};

// With those that its subgraphs take from outside, and without the optional ones that it omits.
Names inputs_of(const Node& node);
// Empty if it is omitted.
std::string input_at(const Node& node, int place);
// Of a node with two inputs.
const std::string& other_input(const Node& node, const std::string& one);

bool is_one_of(const Node& node, std::initializer_list<std::string_view> ops);
const proto::AttributeProto* attribute(const Node& node, std::string_view name);
Index integer(const Node& node, std::string_view name, Index otherwise);
float real(const Node& node, std::string_view name, float otherwise);

// Its own, or else its first output's.
std::string name_of(const Node& node);
// Such as "the node /fc/MatMul (MatMul)".
std::string describe(const Node& node);

}  // namespace dyt::onnx
