#include "export/litert.hpp"

#include "export/litert_emitter.hpp"

namespace dyt::exporting::litert {
namespace {

constexpr Index kValidPadding = 1;  // as LiteRT numbers its paddings

const std::map<std::string, std::string> kElementwise{
    {"Add", "ADD"},         {"Sub", "SUB"},       {"Mul", "MUL"},         {"Tanh", "TANH"},
    {"Relu", "RELU"},       {"Sqrt", "SQRT"},     {"Abs", "ABS"},         {"Sigmoid", "LOGISTIC"},
    {"Equal", "EQUAL"},     {"Less", "LESS"},     {"Greater", "GREATER"}, {"Where", "SELECT_V2"},
    {"And", "LOGICAL_AND"}, {"Or", "LOGICAL_OR"}, {"Not", "LOGICAL_NOT"}, {"Max", "MAXIMUM"},
    {"Min", "MINIMUM"}};

Element element_of(const Value* value) {
  if (value->type == kBool) return Element::boolean;
  return value->is_real() ? Element::float32 : Element::int32;
}

const Shape& fixed_shape(const Value* value) {
  if (value->is_static()) return value->sizes();
  const std::string& name = value->producer != nullptr ? value->producer->op : value->name;
  throw std::invalid_argument("LiteRT needs fixed sizes, but those of " + name + " vary");
}

[[noreturn]] void refuse(const Node& node) {
  throw std::invalid_argument("dyt has no form in LiteRT for this model's operator " + node.op);
}

Axes axes_from(Index first, Index rank) {
  Axes axes = all_axes(rank);
  axes.erase(axes.begin(), axes.begin() + first);
  return axes;
}

Axes channels_last(Index rank) {
  Axes order = all_axes(rank);
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

// A signal of one axis is a picture of one row.
Shape as_pair(Shape values, Index usual) {
  values.insert(values.begin(), 2 - values.size(), usual);
  return values;
}

template <class T>
Array<T> as_picture(const Array<T>& values) {
  Shape shape = values.shape();
  shape.insert(shape.begin() + 2, 4 - shape.size(), 1);
  return values.reshaped(shape).transposed(channels_last(4));
}

class Translation {
 public:
  Translation(Graph& graph, const Preparation& preparation) {
    for (const Value* value : graph.inputs()) add_input(value);
    for (const Node* node : graph.nodes()) {
      if (node->output()->is_constant()) continue;  // Its readers take the values.
      out_.node = node->name;
      if (node->op == "Split") {
        split(*node);
        continue;
      }
      const View& y = views_.emplace(node->output(), translated(*node)).first->second;
      Tensor& tensor = out_.model.tensors[y.source];
      if (tensor.node == node->name) tensor.limits = preparation.limits(*node->output());
    }
    for (const Value* value : graph.outputs())
      out_.model.outputs.emplace_back(value->name, tensor(value));
  }

  Model take() { return std::move(out_.model); }

 private:
  // Pictures have their channels last, and a mask is a float, so that it becomes int8.
  void add_input(const Value* value) {
    const Shape& shape = fixed_shape(value);
    const auto convolves = [](const Node* node) { return node->op == "Conv"; };
    const bool is_picture = value->rank() > 2 && std::ranges::all_of(value->uses, convolves);
    const Axes order = is_picture ? channels_last(value->rank()) : all_axes(value->rank());
    const Element element = value->name == "attention_mask" ? Element::float32 : element_of(value);
    const TensorId id = out_.declare(value->name, permuted(shape, order), element);
    out_.model.inputs.emplace_back(value->name, id);
    out_.model.input_orders[value->name] = order;
    views_.emplace(value, out_.view(id).transposed(inverse_of(order)));
  }

  static Known known(const Value* value) { return {value->constant(), element_of(value)}; }
  static Known number(double value) { return {Reals::scalar(static_cast<float>(value))}; }

  Operand operand(const Value* value) const {
    return value->is_constant() ? Operand(known(value)) : views_.at(value);
  }
  View view(const Value* value) {
    return value->is_constant() ? out_.view(tensor(value)) : views_.at(value);
  }
  TensorId tensor(const Value* value) {
    return value->is_constant() ? out_.constant(known(value)) : out_.tensor(views_.at(value));
  }
  View each(const std::string& name, const std::vector<Operand>& operands) {
    return out_.elementwise(name, operands);
  }
  // An operator that gives the node's output as it is.
  View whole(const std::string& name, const Node& node, const std::vector<TensorId>& inputs,
             const Attributes& options) {
    const Value* y = node.output();
    return out_.view(out_.add(name, inputs, fixed_shape(y), element_of(y), options));
  }

  View translated(const Node& node) {
    const Value *x = node.optional_input(0), *y = node.output();
    if (const auto found = kElementwise.find(node.op); found != kElementwise.end()) {
      std::vector<Operand> operands;
      for (const Value* input : node.inputs) operands.push_back(operand(input));
      return out_.elementwise(found->second, operands, element_of(y));
    }
    if (node.is({"Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity"}))
      return view(x).reshaped(fixed_shape(y));
    if (node.op == "Transpose") return view(x).transposed(node.attribute<Axes>("perm"));
    if (node.op == "Expand") return expanded(view(x), fixed_shape(y));
    if (node.op == "Slice") return slice(node);
    if (node.op == "Gather") return gather(node);
    if (node.op == "Concat") return concatenation(node);
    if (node.op == "Cast") return cast(view(x), element_of(y));
    if (node.op == "CumSum") return cumulative_sum(node);
    if (node.op == "Gelu") return gelu(node);
    if (node.op == "Clip") return clip(node);
    if (node.op == "Pow") return power(node);
    if (node.op == "Reciprocal") return reciprocal(x);
    if (node.op == "Div") return quotient(x, node.inputs[1]);
    if (node.is({"ReduceSum", "ReduceMean", "ReduceL2"})) return reduction(node);
    if (node.is({"LayerNormalization", "InstanceNormalization"})) return normalised(node);
    if (node.op == "Softmax") return softmax(node);
    if (node.op == "Gemm") return gemm(node);
    if (node.op == "MatMul") return matrix_product(node);
    if (node.op == "Conv") return convolution(node);
    refuse(node);
  }

  static View expanded(const View& x, const Shape& shape) {
    return {x.source, x.places.broadcast_to(shape)};
  }

  void split(const Node& node) {
    const auto [source, places] = view(node.inputs[0]);
    const Index axis = axis_in(node.attribute("axis"), places.rank());
    Index start = 0;
    for (const Value* part : node.outputs) {
      const Index size = fixed_shape(part).at(axis);
      views_.emplace(part, View{source, places.sliced(axis, start, size)});
      start += size;
    }
  }

  // The output's shape says where each cut ends.
  View slice(const Node& node) {
    auto [source, places] = view(node.inputs[0]);
    const Shape starts = node.inputs[1]->integers().values();
    const auto given = [&](std::size_t place, const Shape& usual) {
      const Value* value = node.optional_input(place);
      return value != nullptr ? value->integers().values() : usual;
    };
    const Shape axes = given(3, all_axes(std::ssize(starts)));
    const Shape steps = given(4, Shape(starts.size(), 1));
    for (std::size_t i = 0; i < starts.size(); ++i) {
      const Index axis = axis_in(axes[i], places.rank()), size = places.shape().at(axis);
      const Index start = std::max<Index>(std::min(axis_in(starts[i], size), size - 1), 0);
      places = places.sliced(axis, start, fixed_shape(node.output()).at(axis), steps[i]);
    }
    return {source, places};
  }

  View gather(const Node& node) {
    const Value *x = node.inputs[0], *indices = node.inputs[1];
    const Index axis = node.attribute("axis");
    if (!indices->is_constant())
      return whole("GATHER", node, {tensor(x), tensor(indices)}, {{"axis", axis}});
    const auto [source, places] = view(x);
    return {source, taken(places, indices->integers(), axis_in(axis, places.rank()))};
  }

  View concatenation(const Node& node) {
    std::vector<TensorId> parts;
    for (const Value* part : node.inputs) parts.push_back(tensor(part));
    return out_.view(out_.add("CONCATENATION", parts, fixed_shape(node.output()),
                              out_[parts[0]].element, {{"axis", node.attribute("axis")}}));
  }

  View cast(const View& x, Element element) {
    return out_[x.source].element == element ? x : out_.elementwise("CAST", {x}, element);
  }

  View cumulative_sum(const Node& node) {
    const Attributes options{{"exclusive", node.attribute("exclusive")},
                             {"reverse", node.attribute("reverse")}};
    return whole("CUMSUM", node, {tensor(node.inputs[0]), tensor(node.inputs[1])}, options);
  }

  View gelu(const Node& node) {
    const Index is_approximate = node.attribute<std::string>("approximate") == "tanh" ? 1 : 0;
    return out_.elementwise("GELU", {view(node.inputs[0])}, Element::float32,
                            {{"approximate", is_approximate}});
  }

  View clip(const Node& node) {
    View y = view(node.inputs[0]);
    for (const auto& [place, name] : {std::pair(1, "MAXIMUM"), std::pair(2, "MINIMUM")}) {
      if (const Value* bound = node.optional_input(place))
        y = out_.elementwise(name, {y, operand(bound)}, element_of(node.inputs[0]));
    }
    return y;
  }

  View power(const Node& node) {
    const auto is = [&](int count) {
      const auto equals = [&](const auto& x) { return x.size() == 1 && *x.data() == count; };
      return node.inputs[1]->is_constant() && std::visit(equals, node.inputs[1]->constant());
    };
    if (!is(2) && !is(3)) refuse(node);
    const View x = view(node.inputs[0]), square = each("MUL", {x, x});
    return is(2) ? square : each("MUL", {square, x});
  }

  View reciprocal(const Value* x) {
    const Node* root = x->made_by({"Sqrt"});
    return root != nullptr ? each("RSQRT", {view(root->inputs[0])})
                           : each("DIV", {number(1), view(x)});
  }

  // An NPU has no division, but has a table for the inverse root of a count or a length.
  View quotient(const Value* x, const Value* divisor) {
    if (divisor->made_by({"Clip", "Expand", "Sqrt", "ReduceL2"}) == nullptr || !x->is_real())
      return out_.elementwise("DIV", {operand(x), operand(divisor)}, element_of(x));
    const View root = each("RSQRT", {view(divisor)});
    return each("MUL", {each("MUL", {operand(x), root}), root});
  }

  View reduction(const Node& node) {
    const View x = view(node.inputs[0]);
    const Value* given = node.optional_input(1);
    const Axes axes = given != nullptr ? given->integers().values() : all_axes(x.places.rank());
    const Shape& shape = fixed_shape(node.output());
    if (node.op != "ReduceL2")
      return out_.reduced(node.op == "ReduceSum" ? "SUM" : "MEAN", x, axes).reshaped(shape);
    const View squares = out_.reduced("SUM", each("MUL", {x, x}), axes);
    return each("MUL", {squares, each("RSQRT", {squares})}).reshaped(shape);
  }

  View normalised(const Node& node) {
    const View x = view(node.inputs[0]);
    const Index rank = x.places.rank();
    const bool is_by_channel = node.op == "InstanceNormalization";
    const Axes axes =
        axes_from(is_by_channel ? 2 : axis_in(node.attribute("axis", -1), rank), rank);
    View y = each("SUB", {x, out_.reduced("MEAN", x, axes)});
    const View variance = out_.reduced("MEAN", each("MUL", {y, y}), axes);
    const Known eps = number(node.attribute<double>("epsilon", 1e-5));
    y = each("MUL", {y, each("RSQRT", {each("ADD", {variance, eps})})});
    for (const auto& [place, name] : {std::pair(1, "MUL"), std::pair(2, "ADD")}) {
      if (node.optional_input(place) == nullptr) continue;
      const Reals values = node.inputs[place]->reals();
      Shape shape = values.shape();
      if (is_by_channel) shape.resize(rank - 1, 1);
      y = each(name, {y, Known{values.reshaped(shape)}});
    }
    return y;
  }

  View softmax(const Node& node) {
    const Index axis = node.attribute("axis", -1);
    const View rows = view(node.inputs[0]).with_axes_swapped(axis, -1);
    const TensorId y =
        out_.add("SOFTMAX", {out_.tensor(rows)}, rows.shape(), Element::float32, {{"beta", 1.0}});
    return out_.view(y).with_axes_swapped(axis, -1);
  }

  static Reals bias_of(const Node& node, Index outputs) {
    const Value* bias = node.optional_input(2);
    return bias != nullptr ? bias->reals() : Reals(std::vector<float>(outputs));
  }

  // The weight is outputs x inputs.
  View layer(const View& x, const Reals& weight, const Reals& bias) {
    const Index outputs = weight.shape()[0], inputs = weight.shape()[1];
    const Index rows = x.places.size() / inputs;
    const std::vector<TensorId> operands{out_.tensor(x.reshaped({rows, inputs})),
                                         out_.constant({weight}), out_.constant({bias})};
    return out_.view(out_.add("FULLY_CONNECTED", operands, {rows, outputs}));
  }

  View gemm(const Node& node) {
    if (node.attribute("transB") == 0 || !node.inputs[1]->is_constant()) refuse(node);
    const Reals weight = node.inputs[1]->reals();
    return layer(view(node.inputs[0]), weight, bias_of(node, weight.shape()[0]));
  }

  View matrix_product(const Node& node) {
    const Value *a = node.inputs[0], *b = node.inputs[1];
    if (b->is_constant() && b->reals().rank() == 2) {
      const Reals weight = b->reals().transposed({1, 0});
      const View y = layer(view(a), weight, bias_of(node, weight.shape()[0]));
      return y.reshaped(fixed_shape(node.output()));
    }
    // An Ethos-U multiplies rows by rows, and would transpose b itself.
    const std::vector<TensorId> inputs{tensor(a), out_.tensor(view(b).with_axes_swapped(-1, -2))};
    return whole("BATCH_MATMUL", node, inputs, {{"adjY", 1}});
  }

  // As a linear layer: an Ethos-U takes as long for one wide stride as for all the rest.
  View patches(const View& picture, const Reals& kernel, const Reals& bias, const Shape& result) {
    const Index rows = result[1], columns = result[2], outputs = result[3];
    const Index height = kernel.shape()[1], width = kernel.shape()[2];
    const Places used = picture.places.sliced(1, 0, rows * height).sliced(2, 0, columns * width);
    const Places grid = used.reshaped({result[0], rows, height, columns, width * used.shape()[3]});
    const Reals weight = kernel.reshaped({outputs, kernel.size() / outputs});
    return layer({picture.source, grid.with_axes_swapped(2, 3)}, weight, bias).reshaped(result);
  }

  TensorId padded(TensorId picture, const Shape& before, const Shape& after) {
    if (std::ranges::max(before) == 0 && std::ranges::max(after) == 0) return picture;
    Shape shape = out_[picture].shape;
    for (const int axis : {0, 1}) shape[axis + 1] += before[axis] + after[axis];
    const Integers margins({4, 2}, Shape{0, 0, before[0], after[0], before[1], after[1], 0, 0});
    return out_.add("PAD", {picture, out_.indices(margins)}, shape);
  }

  View convolution(const Node& node) {
    const Index rank = node.inputs[0]->rank();
    if ((rank != 3 && rank != 4) || !node.inputs[1]->is_constant()) refuse(node);
    const View x = view(node.inputs[0]);
    const View picture{x.source, as_picture(x.places)};
    const Reals kernel = as_picture(node.inputs[1]->reals());
    const Reals bias = bias_of(node, kernel.shape()[0]);
    const Shape& shape = fixed_shape(node.output());
    const Shape sides = as_pair({shape.begin() + 2, shape.end()}, 1);
    const Shape result{shape[0], sides[0], sides[1], shape[1]};
    const auto channels_first = [&](const View& y) {
      return y.transposed(inverse_of(channels_last(4))).reshaped(shape);
    };

    const Shape pads = node.attribute<Axes>("pads", Shape(4));
    const auto middle = pads.begin() + std::ssize(pads) / 2;
    const Shape before = as_pair({pads.begin(), middle}, 0),
                after = as_pair({middle, pads.end()}, 0);
    const Shape strides = as_pair(node.attribute<Axes>("strides"), 1);
    const Shape dilations = as_pair(node.attribute<Axes>("dilations"), 1);
    const Index groups = node.attribute("group", 1);
    if (rank == 4 && groups == 1 && std::ranges::max(pads) == 0 && product(dilations) == 1 &&
        strides == Shape{kernel.shape()[1], kernel.shape()[2]}) {
      return channels_first(patches(picture, kernel, bias, result));
    }

    const Attributes options{{"strideH", strides[0]},
                             {"strideW", strides[1]},
                             {"dilationHFactor", dilations[0]},
                             {"dilationWFactor", dilations[1]},
                             {"padding", kValidPadding}};
    const Index inputs = kernel.shape()[3], outputs = shape[1] / groups;
    std::vector<TensorId> parts;
    for (Index group = 0; group < groups; ++group) {
      const View part{x.source, picture.places.sliced(3, group * inputs, inputs)};
      const std::vector<TensorId> operands{
          padded(out_.tensor(part), before, after),
          out_.constant({kernel.sliced(0, group * outputs, outputs)}),
          out_.constant({bias.sliced(0, group * outputs, outputs)})};
      const Shape size{shape[0], sides[0], sides[1], outputs};
      parts.push_back(out_.add("CONV_2D", operands, size, Element::float32, options));
    }
    if (groups > 1)
      parts = {out_.add("CONCATENATION", parts, result, Element::float32, {{"axis", 3}})};
    return channels_first(out_.view(parts[0]));
  }

  Emitter out_;
  std::map<const Value*, View> views_;
};

// Sums over a whole row or text, and what divides by them, need more than 8 bits.
std::set<std::string> wide_nodes(Graph& graph, const Preparation& preparation) {
  std::set<std::string> wide;
  for (const Node* node : graph.nodes()) {
    if (node->is({"LayerNormalization", "InstanceNormalization", "ReduceSum", "ReduceMean",
                  "ReduceL2", "Div", "Clip", "Sqrt", "Reciprocal", "Pow"})) {
      wide.insert(node->name);
    }
  }
  for (const std::string& name : preparation.wide_shares()) {
    wide.insert(graph.find(name)->producer->name);
    for (const Node* user : graph.find(name)->uses) wide.insert(user->name);
  }
  return wide;
}

}  // namespace

Model translate(Graph& graph, const Preparation& preparation) {
  Model model = Translation(graph, preparation).take();
  const std::set<std::string> wide = wide_nodes(graph, preparation);
  for (Tensor& tensor : model.tensors) tensor.is_wide = wide.contains(tensor.node);
  return model;
}

}  // namespace dyt::exporting::litert
