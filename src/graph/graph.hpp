// One forward pass of a model, as plain data. A front end fills it, and the queries read it.
//
// A node is one operator. A reshape, a transpose or a slice needs no node: an edge has the shape in
// which its reader saw the tensor. An operator that writes in place is a new node.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace dyt::graph {

// Places in the graph's lists. A tied weight is one parameter for each of its owners.
using ModuleId = std::int32_t;
using ParameterId = std::int32_t;
using CallId = std::int32_t;
using NodeId = std::int32_t;
using Shape = std::vector<std::int64_t>;

struct Module {
  std::string name;                    // its path, which is empty for the model itself
  bool can_get_bias = false;           // a linear layer that has none, and would add one if it had
  bool can_be_widened = false;         // a linear layer that works with a weight of another size
  bool is_embedding = false;           // a layer whose job is to look rows up
  bool normalises_other_axes = false;  // a norm, but not of the last axis alone
};

struct Parameter {
  std::string name;  // its whole path
  ModuleId module = 0;
  Shape shape;
  Shape strides;
};

// A view of a parameter. Its start and its strides count elements.
struct Region {
  ParameterId parameter = 0;
  std::int64_t start = 0;
  Shape shape;
  Shape strides;

  bool operator==(const Region&) const = default;
};

enum class Element : std::uint8_t { real, index, other };

// A tensor, as one operator reads it.
struct Edge {
  NodeId source = 0;
  Shape shape;
  Element element = Element::real;
  std::vector<Region> regions;  // if it is a view of a parameter: one for each owner
  std::optional<double> value;  // of arithmetic's operand with one element; NaN if unknown
  bool is_swapped = false;      // Its batch and sequence axes have changed places since the source.
  // It is a norm's output, but the axis that its reader sums over is not the channels in order.
  bool is_rearranged = false;
};

enum class Op : std::uint8_t {
  input,
  constant,  // a number, a parameter or a buffer
  output,    // Its inputs leave the model. Its name says how, as a sentence.
  blank,     // a new tensor that takes only a shape or a type from its inputs
  fill,      // overwrites its input with one value

  // These hand on the values of their first input.
  copy,     // also a cast between real types, and a choice or a repetition of elements
  gather,   // the rows of a matrix at the indices in its second input
  dropout,  // Its second input is the rate.

  norm,         // one call of a norm module, of whose inside the graph has nothing
  inline_norm,  // a normalisation outside any norm module
  lookup,       // an embedding: a table and indices
  linear,
  product,  // of matrices, either of which may be a weight
  convolution,
  attention,
  softmax,
  mixing,   // a scan, a Fourier transform or pooling, which may mix tokens
  routing,  // picks the largest

  add,
  weighted_add,
  multiply,
  divide,
  power,
  inverse_root,
  rectifier,  // 0 at 0, and the identity for large inputs: ReLU, GELU, SiLU and their kin
  sigmoid,
  tanh,
  erf,
  activation,  // any other

  other,
};

struct Node {
  Op op = Op::other;
  std::string name;  // the front end's own for the operator, which messages quote
  CallId call = 0;   // the innermost that was running
  std::vector<Edge> inputs;
  bool is_real = true;  // Some output of it is.
  // A linear layer, a product or an unpadded, ungrouped convolution whose inputs are x, the weight
  // as outputs x inputs (x kernel), and perhaps a bias.
  bool is_affine = false;
};

// One run of a module.
struct Call {
  ModuleId module = 0;
  std::optional<CallId> parent;
  std::optional<NodeId> argument;  // its first, if that is a tensor
  std::vector<NodeId> results;     // the real ones
  bool returns_tensor = true;      // alone, and in no container
};

// Nodes come after their sources, and calls after their parents.
struct Graph {
  std::vector<Module> modules;
  std::vector<Parameter> parameters;
  std::vector<Call> calls;
  std::vector<Node> nodes;
};

// Throws std::invalid_argument if an id is out of range or out of order, or an operator lacks an
// input. Each query starts with this.
void validate(const Graph& graph);

std::int64_t element_count(const Shape& shape);

// The module whose own code ran the node.
ModuleId caller_of(const Graph& graph, NodeId node);

// For messages: its path, or "the model".
std::string name_of(const Graph& graph, ModuleId module);

// The node's call, and then each one around it.
std::vector<CallId> calls_around(const Graph& graph, NodeId node);

}  // namespace dyt::graph
