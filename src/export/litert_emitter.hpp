// Adds LiteRT's operators on views, and moves a view's values only once something needs them.
#pragma once

#include <tuple>

#include "export/litert.hpp"
#include "export/views.hpp"

namespace dyt::exporting::litert {

struct View {
  TensorId source;
  Places places;

  [[nodiscard]] const Shape& shape() const { return places.shape(); }
  [[nodiscard]] View reshaped(const Shape& sizes) const { return {source, places.reshaped(sizes)}; }
  [[nodiscard]] View transposed(const Axes& order) const {
    return {source, places.transposed(order)};
  }
  [[nodiscard]] View with_axes_swapped(Index a, Index b) const {
    return {source, places.with_axes_swapped(a, b)};
  }
};

// A constant is moved here and now, so it needs no view.
struct Known {
  Constant values;
  Element element = Element::float32;
};

using Operand = std::variant<View, Known>;

class Emitter {
 public:
  Model model;
  std::string node;  // that is being translated

  [[nodiscard]] const Tensor& operator[](TensorId id) const { return model.tensors.at(id); }

  TensorId declare(const std::string& name, const Shape& shape, Element element);
  TensorId constant(const Known& known);
  TensorId indices(const Integers& values) { return constant({values, Element::int32}); }
  TensorId add(const std::string& name, const std::vector<TensorId>& inputs, const Shape& shape,
               Element element = Element::float32, const Attributes& options = {});

  [[nodiscard]] View view(TensorId id) const { return {id, places_in((*this)[id].shape)}; }
  // A tensor with the view's values.
  TensorId tensor(const View& view);

  // In its largest operand's layout, and with no repeats.
  View elementwise(const std::string& name, const std::vector<Operand>& operands,
                   Element element = Element::float32, const Attributes& options = {});
  // The axes stay, with a size of 1.
  View reduced(const std::string& name, View x, Axes axes);

 private:
  TensorId move(const std::string& name, TensorId x, const std::vector<Shape>& arguments,
                const Shape& shape);
  TensorId reshaped(TensorId x, const Shape& shape);
  TensorId along(const Route& route, TensorId x);

  std::map<std::tuple<std::string, TensorId, std::vector<Shape>>, TensorId> moved_;
};

}  // namespace dyt::exporting::litert
