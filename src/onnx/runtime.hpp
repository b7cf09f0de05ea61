// Runs a network, or parts of it, in ONNX Runtime.
#pragma once

#include <memory>
#include <vector>

#include "onnx/network.hpp"

namespace Ort {
struct Session;
}

namespace dyt::onnx {

class Program {
 public:
  // Some nodes of a network, which must outlive it. It takes no copy of their weights.
  Program(const Network& network, std::vector<const Node*> nodes, Names outputs);
  // Likewise all of it, with what the file declares of each value, so that the runtime checks that.
  static Program whole(const Network& network, Names outputs);
  // As a user's default session would run it. The network may go afterwards.
  static Program as_deployed(const Network& network, Names outputs);

  // Takes what it needs from `values`, in the types that the model declares.
  Values run(const Values& values);

 private:
  void start(proto::ModelProto& model, bool is_default);
  void start_part(const Values& values);

  const Network* network_;
  std::vector<const Node*> nodes_;
  Names outputs_;
  bool is_whole_ = false;
  std::map<std::string, Type> inputs_;
  Values weights_;
  std::shared_ptr<Ort::Session> session_;
};

}  // namespace dyt::onnx
