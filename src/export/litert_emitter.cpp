#include "export/litert_emitter.hpp"

namespace dyt::exporting::litert {
namespace {

Shape shape_of(const Known& known) {
  return std::visit([](const auto& values) { return values.shape(); }, known.values);
}

Shape shape_of(const View& view) { return view.shape(); }

template <class T>
Array<T> with_rank(const Array<T>& values, std::size_t rank) {
  Shape shape = values.shape();
  shape.insert(shape.begin(), rank - shape.size(), 1);
  return values.reshaped(shape);
}

}  // namespace

TensorId Emitter::declare(const std::string& name, const Shape& shape, Element element) {
  model.tensors.push_back({name, shape, element});
  return std::ssize(model.tensors) - 1;
}

TensorId Emitter::constant(const Known& known) {
  const std::string name = "constant:" + std::to_string(model.tensors.size());
  const TensorId id = declare(name, shape_of(known), known.element);
  model.tensors[id].values = known.values;
  return id;
}

TensorId Emitter::add(const std::string& name, const std::vector<TensorId>& inputs,
                      const Shape& shape, Element element, const Attributes& options) {
  const TensorId id = declare(node + ":" + std::to_string(model.tensors.size()), shape, element);
  model.tensors[id].node = node;
  model.operators.push_back({name, inputs, id, options});
  return id;
}

TensorId Emitter::move(const std::string& name, TensorId x, const std::vector<Shape>& arguments,
                       const Shape& shape) {
  const auto [found, is_new] = moved_.try_emplace({name, x, arguments}, 0);
  if (!is_new) return found->second;
  std::vector<TensorId> inputs{x};
  for (const Shape& argument : arguments) inputs.push_back(indices(Integers(argument)));
  const TensorId id = add(name, inputs, shape, (*this)[x].element);
  const Tensor& from = (*this)[x];
  if (!from.values) model.tensors[id].source = from.source.empty() ? from.name : from.source;
  return found->second = id;
}

TensorId Emitter::reshaped(TensorId x, const Shape& shape) {
  return (*this)[x].shape == shape ? x : move("RESHAPE", x, {shape}, shape);
}

TensorId Emitter::along(const Route& route, TensorId x) {
  if (route.sizes != route.shape)
    x = move("SLICE", reshaped(x, route.shape), {route.starts, route.sizes}, route.sizes);
  if (std::ranges::is_sorted(route.order)) return x;
  return move("TRANSPOSE", reshaped(x, route.sizes), {route.order},
              permuted(route.sizes, route.order));
}

TensorId Emitter::tensor(const View& view) {
  const Index size = product((*this)[view.source].shape);
  if (const std::optional<Route> route = route_to(view.places, size))
    return reshaped(along(*route, view.source), view.shape());
  const Shape places = view.places.map([](Index place) { return place; }).values();
  const TensorId flat = reshaped(view.source, {size});
  return reshaped(move("GATHER", flat, {places}, {view.places.size()}), view.shape());
}

View Emitter::elementwise(const std::string& name, const std::vector<Operand>& operands,
                          Element element, const Attributes& options) {
  Shape shape;
  for (const Operand& operand : operands)
    shape = broadcast_shapes(shape, std::visit([](auto& x) { return shape_of(x); }, operand));
  const auto compact = [&](const View& x) -> View {
    return {x.source, with_rank(without_repeats(x.places), shape.size())};
  };
  Axes order = all_axes(std::ssize(shape));
  Index largest = 0;
  for (const Operand& operand : operands) {
    const View* x = std::get_if<View>(&operand);
    if (x == nullptr || compact(*x).places.size() <= largest) continue;
    largest = compact(*x).places.size();
    order = order_in_source(compact(*x).places);
  }

  std::vector<TensorId> inputs;
  Shape result;
  for (const Operand& operand : operands) {
    if (const auto* known = std::get_if<Known>(&operand)) {
      const auto turned = [&](const auto& values) {
        return Constant(with_rank(values, shape.size()).transposed(order));
      };
      inputs.push_back(constant({std::visit(turned, known->values), known->element}));
    } else {
      inputs.push_back(tensor(compact(std::get<View>(operand)).transposed(order)));
    }
    result = broadcast_shapes(result, (*this)[inputs.back()].shape);
  }
  const View y = view(add(name, inputs, result, element, options)).transposed(inverse_of(order));
  return {y.source, y.places.broadcast_to(shape)};
}

View Emitter::reduced(const std::string& name, View x, Axes axes) {
  for (Index& axis : axes) axis = axis_in(axis, x.places.rank());
  const auto reduced_shape = [&] {
    Shape shape = x.shape();
    for (const Index axis : axes) shape.at(axis) = 1;
    return shape;
  };
  const Shape whole = reduced_shape();
  const auto repeats = [&](Index axis) {
    return x.shape()[axis] > 1 && x.places.strides()[axis] == 0;
  };
  if (std::ranges::none_of(axes, repeats)) x.places = without_repeats(x.places);
  const std::vector<TensorId> inputs{tensor(x), indices(Integers(axes))};
  const TensorId y =
      add(name, inputs, reduced_shape(), (*this)[x.source].element, {{"keepDims", 1}});
  return {y, view(y).places.broadcast_to(whole)};
}

}  // namespace dyt::exporting::litert
