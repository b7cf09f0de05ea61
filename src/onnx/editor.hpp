// Adds nodes and constants to a network. Call its `tidy` afterwards.
#pragma once

#include <set>
#include <string>

#include "convert/convert.hpp"
#include "onnx/network.hpp"

namespace dyt::onnx {

class Editor {
 public:
  explicit Editor(Network& edited);

  // New names start with this.
  void work_on(std::string name) { prefix_ = std::move(name); }
  std::string new_name(std::string_view hint);

  // Each returns the name of its output.
  std::string constant(const Tensor& values);
  std::string constant(converter::ConstRow values);
  std::string constant(float value);
  std::string indices(const Shape& values);
  std::string add(const std::string& op, const Names& inputs);
  std::string map(const std::string& x, const Matrix& weight);  // outputs x inputs
  std::string reduce_channels(const std::string& op, const std::string& x);
  std::string centred(const std::string& x);
  std::string sigma(const std::string& x, double eps);  // of what is centred already
  std::string norm(const std::string& x, const converter::Norm& norm);

  Node& last() { return network.nodes.back(); }
  void set_attribute(const std::string& name, Index value);
  void set_attribute(const std::string& name, float value);

  Node& writer_of(const std::string& value);
  // Gives another name to what a node writes, and returns that. A new node must then write `value`.
  std::string take_output(const std::string& value);
  // The last node writes `value`, in place of whichever did.
  void last_writes(const std::string& value);
  // In the nodes before the place `end`, but not inside their subgraphs.
  void redirect_readers(const std::string& from, const std::string& to, std::size_t end);

  Network& network;

 private:
  std::string prefix_;
  std::set<std::string> names_;
};

}  // namespace dyt::onnx
