// An exported graph of ONNX's operators, as plain data that rules can rewrite.
//
// A node never changes what it reads. A rule adds nodes, and has one of them write a value in the
// place of the node that did. So a value keeps its name and its readers, and the front end only has
// to add the new nodes to its own graph.
#pragma once

#include <deque>
#include <list>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <variant>

#include "export/array.hpp"

namespace dyt::exporting {

// As ONNX numbers them. Any other number is a type too.
enum Type : std::uint8_t { kUntyped = 0, kFloat = 1, kInt16 = 5, kInt64 = 7, kBool = 9 };

// In a value's shape, a size that varies is negative. Equal numbers are equal sizes, but for this.
inline constexpr Index kUnknownSize = -1;

using Constant = std::variant<Reals, Integers>;
using Attribute = std::variant<Index, double, std::string, Axes>;
using Attributes = std::map<std::string, Attribute, std::less<>>;
using Operators = std::initializer_list<std::string_view>;

struct Node;

struct Value {
  std::string name;
  Type type = kUntyped;
  std::optional<Shape> shape = {};
  std::function<Constant()> load = {};  // of a constant; a model's weights are read only if needed
  bool is_input = false;
  bool is_output = false;  // or a subgraph reads it
  bool is_new = false;
  Node* producer = nullptr;
  std::vector<Node*> uses = {};

  [[nodiscard]] bool is_real() const;
  [[nodiscard]] bool is_static() const;
  [[nodiscard]] Index rank() const { return shape ? std::ssize(*shape) : -1; }
  // Throws if its shape is unknown.
  [[nodiscard]] const Shape& sizes() const;

  // Its producer if that is one of these, or else null.
  [[nodiscard]] Node* made_by(Operators operators) const;
  // The nodes that read its values, and not only its shape. Null stands for the graph's user.
  [[nodiscard]] std::vector<Node*> readers() const;
  [[nodiscard]] bool is_shared() const { return readers().size() > 1; }

  // A transposed constant is one too, since that is how a tied table reaches the output layer.
  [[nodiscard]] bool is_constant() const;
  // These throw unless it is a constant of that kind.
  [[nodiscard]] Constant constant() const;
  [[nodiscard]] Reals reals() const { return std::get<Reals>(constant()); }
  [[nodiscard]] Integers integers() const { return std::get<Integers>(constant()); }
};

using Values = std::vector<Value*>;

struct Node {
  std::string name;
  std::string op;  // after its domain and "::", if it has one
  Values inputs;   // null where one is skipped
  Values outputs;
  Attributes attributes;
  bool is_new = false;
  bool is_dropped = false;

  [[nodiscard]] bool is(Operators operators) const;
  [[nodiscard]] Value* output() const { return outputs.at(0); }
  [[nodiscard]] Value* optional_input(std::size_t place) const {
    return place < inputs.size() ? inputs[place] : nullptr;
  }

  template <class T = Index>
  [[nodiscard]] T attribute(std::string_view key, std::type_identity_t<T> usual = {}) const {
    const auto found = attributes.find(key);
    return found == attributes.end() ? usual : std::get<T>(found->second);
  }
};

class Graph;

// Returns a new value that takes the place of the node's output, or null.
using Rule = std::function<Value*(Graph&, Node&)>;

class Graph {
 public:
  Graph() = default;
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  // The front end declares all values, and then the nodes in the order in which they run.
  void declare(Value value);
  void declare(Node node);

  [[nodiscard]] Value* find(const std::string& name) const { return by_name_.at(name); }
  [[nodiscard]] const Values& inputs() const { return inputs_; }
  [[nodiscard]] const Values& outputs() const { return outputs_; }
  [[nodiscard]] std::vector<Node*> nodes();

  // New nodes go before this one, or after the one that writes this value.
  void insert_before(const Node& node) { place_ = places_.at(&node); }
  void insert_after(const Value& value);

  Value* constant(const Reals& values);
  Value* constant(const Integers& values, Type type = kInt64);
  Value* number(double value) { return constant(Reals::scalar(static_cast<float>(value))); }
  Value* sizes(const Shape& values) { return constant(Integers(values)); }

  // The output has the type and the shape of `like`. Without it, the front end infers them.
  Value* add(const std::string& op, const Values& inputs, const Value* like = nullptr,
             const Attributes& attributes = {});
  // The same operator on other inputs of the same shapes.
  Value* repeat(const Node& node, const Values& inputs);
  // A node with several outputs, which it takes over.
  void add_writer(const std::string& op, const Values& inputs, const Values& outputs,
                  const Attributes& attributes);
  // Makes a new value an output of the graph.
  void expose(Value* value, const std::string& name);

  // The node that wrote `fresh` writes `value` from now on. Nothing may read `fresh`.
  void replace(Value* value, Value* fresh);
  // Until none applies.
  void apply(const std::vector<Rule>& rules);

 private:
  std::string new_name(const std::string& kind);
  Value* new_value(const std::string& kind);
  Node& insert(Node node);
  void drop_if_unread(Node* node);

  std::deque<Value> values_;
  std::list<Node> nodes_;
  std::list<Node>::iterator place_ = nodes_.end();
  std::map<const Node*, std::list<Node>::iterator> places_;
  std::map<std::string, Value*> by_name_;
  std::set<std::string> names_;
  Values inputs_, outputs_;
};

}  // namespace dyt::exporting
