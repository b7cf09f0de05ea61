#include "export/onnx_graph.hpp"

namespace dyt::exporting {

bool Value::is_real() const {
  constexpr int float16 = 10, float64 = 11, bfloat16 = 16;
  const int code = type;
  return type == kFloat || code == float16 || code == float64 || code == bfloat16;
}

bool Value::is_static() const {
  return shape && std::ranges::all_of(*shape, [](Index size) { return size >= 0; });
}

const Shape& Value::sizes() const {
  if (!shape) throw std::invalid_argument("the exporter left the shape of " + name + " unknown");
  return *shape;
}

Node* Value::made_by(Operators operators) const {
  return producer != nullptr && producer->is(operators) ? producer : nullptr;
}

std::vector<Node*> Value::readers() const {
  std::vector<Node*> found = uses;
  std::erase_if(found, [](const Node* node) { return node->op == "Shape"; });
  if (is_output) found.push_back(nullptr);
  return found;
}

bool Value::is_constant() const {
  const Node* transpose = made_by({"Transpose"});
  return transpose != nullptr ? transpose->inputs[0]->is_constant() : load != nullptr;
}

Constant Value::constant() const {
  if (const Node* transpose = made_by({"Transpose"})) {
    const auto order = transpose->attribute<Axes>("perm");
    return std::visit([&](const auto& values) { return Constant(values.transposed(order)); },
                      transpose->inputs[0]->constant());
  }
  if (!load) throw std::invalid_argument(name + " must be a constant, but is computed");
  return load();
}

bool Node::is(Operators operators) const {
  return std::ranges::find(operators, op) != operators.end();
}

void Graph::declare(Value value) {
  Value* added = &values_.emplace_back(std::move(value));
  by_name_[added->name] = added;
  names_.insert(added->name);
  if (added->is_input) inputs_.push_back(added);
  if (added->is_output) outputs_.push_back(added);
}

void Graph::declare(Node node) {
  names_.insert(node.name);
  insert(std::move(node));
}

std::vector<Node*> Graph::nodes() {
  std::vector<Node*> live;
  for (Node& node : nodes_) {
    if (!node.is_dropped) live.push_back(&node);
  }
  return live;
}

void Graph::insert_after(const Value& value) {
  place_ = value.producer != nullptr ? std::next(places_.at(value.producer)) : nodes_.begin();
}

std::string Graph::new_name(const std::string& kind) {
  for (std::size_t number = names_.size();; ++number) {
    const auto [name, is_free] = names_.insert(kind + "." + std::to_string(number));
    if (is_free) return *name;
  }
}

Value* Graph::new_value(const std::string& kind) {
  declare(Value{.name = new_name(kind), .is_new = true});
  return &values_.back();
}

Node& Graph::insert(Node node) {
  const auto added = nodes_.insert(place_, std::move(node));
  places_[&*added] = added;
  for (Value* input : added->inputs) {
    if (input != nullptr) input->uses.push_back(&*added);
  }
  for (Value* output : added->outputs) output->producer = &*added;
  return *added;
}

Value* Graph::constant(const Reals& values) {
  Value* value = new_value("constant");
  value->type = kFloat;
  value->shape = values.shape();
  value->load = [values] { return values; };
  return value;
}

Value* Graph::constant(const Integers& values, Type type) {
  Value* value = new_value("constant");
  value->type = type;
  value->shape = values.shape();
  value->load = [values] { return values; };
  return value;
}

Value* Graph::add(const std::string& op, const Values& inputs, const Value* like,
                  const Attributes& attributes) {
  Value* output = new_value(op.substr(op.find_last_of(':') + 1));
  if (like != nullptr) {
    output->type = like->type;
    output->shape = like->shape;
  }
  insert({output->name, op, inputs, {output}, attributes, true});
  return output;
}

Value* Graph::repeat(const Node& node, const Values& inputs) {
  return add(node.op, inputs, node.output(), node.attributes);
}

void Graph::add_writer(const std::string& op, const Values& inputs, const Values& outputs,
                       const Attributes& attributes) {
  const Values taken(outputs.begin(), outputs.end());  // They may be those of a node that goes.
  Node& node = *add(op, inputs, nullptr, attributes)->producer;
  while (node.outputs.size() < taken.size()) {
    node.outputs.push_back(new_value("output"));
    node.outputs.back()->producer = &node;
  }
  for (std::size_t i = 0; i < taken.size(); ++i) replace(taken[i], node.outputs[i]);
}

void Graph::expose(Value* value, const std::string& name) {
  value->name = name;
  value->is_output = true;
  outputs_.push_back(value);
}

void Graph::replace(Value* value, Value* fresh) {
  std::ranges::replace(value->producer->outputs, value, fresh);
  std::ranges::replace(fresh->producer->outputs, fresh, value);
  std::swap(value->producer, fresh->producer);
  if (!value->shape) value->shape = fresh->shape;
  drop_if_unread(fresh->producer);
}

// At once, so that the next rule sees who really reads a value.
void Graph::drop_if_unread(Node* node) {
  const auto is_read = [](const Value* value) { return value->is_output || !value->uses.empty(); };
  if (node == nullptr || node->is_dropped || std::ranges::any_of(node->outputs, is_read)) return;
  node->is_dropped = true;
  for (Value* input : node->inputs) {
    if (input == nullptr) continue;
    std::erase(input->uses, node);
    if (input->is_new && !is_read(input)) input->load = nullptr;  // It may be a large weight.
    drop_if_unread(input->producer);
  }
}

void Graph::apply(const std::vector<Rule>& rules) {
  for (bool has_changed = true; has_changed;) {
    has_changed = false;
    for (Node* node : nodes()) {
      insert_before(*node);
      for (const Rule& rule : rules) {
        if (Value* fresh = node->is_dropped ? nullptr : rule(*this, *node)) {
          replace(node->output(), fresh);
          has_changed = true;
        }
      }
    }
  }
}

}  // namespace dyt::exporting
