// Fills the core's graph from a traced network. Every query on that graph is the core's.
#pragma once

#include <vector>

#include "graph/graph.hpp"
#include "onnx/norm_sites.hpp"

namespace dyt::onnx {

// Where one of the graph's parameters lies. Each use of a constant is a parameter of its own, and
// is rewritten alone, so it does not matter that exporters share them.
struct Slot {
  std::string constant;
  bool is_transposed = false;  // a weight that is stored as inputs x outputs
  std::string node = {};       // the output of the node that reads it
  // Of a linear layer: what it is given, and the Add of its bias if that is a node of its own.
  // Of a table: its indices, or nothing for rows that an exporter has looked up beforehand.
  std::string operand = {};
  std::string bias_node = {};
};

struct Recording {
  graph::Graph graph;
  std::vector<Slot> slots;  // by parameter
};

// Also gives each norm its module, its role, and whether that puts it on a stream.
Recording record(const Network& network, std::vector<NormSite>& norms);

// Whether the node only reshapes the tokens, or swaps the batch and sequence axes.
bool keeps_channels(const Network& network, const Node& node);

}  // namespace dyt::onnx
