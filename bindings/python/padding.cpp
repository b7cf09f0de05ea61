// The search for padding, with a Python object as its front end.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <memory>

#include "areas.hpp"
#include "padding/real_tokens.hpp"

// In the search's own namespace, since the other bindings have a Shape and a Call too.
namespace dyt::padding {
namespace {

namespace nb = nanobind;

template <class T>
using Tensor = nb::ndarray<const T, nb::c_contig, nb::device::cpu>;

template <class T>
std::vector<T> values_of(const Tensor<T>& tensor) {
  // Not in braces, which would make two flags of two pointers.
  return std::vector<T>(tensor.data(), tensor.data() + tensor.size());
}

nb::object as_tensor(const std::optional<Flags>& flags) {
  if (!flags) return nb::none();
  auto values = std::make_unique<bool[]>(flags->size());
  std::ranges::copy(*flags, values.get());
  const nb::capsule owner(values.get(),
                          [](void* each) noexcept { delete[] static_cast<bool*>(each); });
  return nb::ndarray<nb::pytorch, bool>(values.release(), {flags->size()}, owner).cast();
}

// From Python's class of that name.
Masks masks_of(nb::handle given) {
  std::vector<Mask> masks;
  for (const auto& [name, values] : nb::borrow<nb::dict>(given)) {
    const auto real = nb::cast<Tensor<bool>>(values);
    const Index positions = real.shape_ptr()[real.ndim() - 1];
    masks.push_back({nb::cast<std::string>(name), static_cast<Index>(real.size()) / positions,
                     positions, values_of(real),
                     nb::cast<Mask::Stream>(given.attr("stream_of")(name))});
  }
  const nb::object frames = given.attr("frames");
  return Masks(masks, [frames](const std::string& name, Index count) -> std::optional<Flags> {
    const nb::object found = frames(name, count);
    if (found.is_none()) return std::nullopt;
    return values_of(nb::cast<Tensor<bool>>(found));
  });
}

Sketches sketches_of(nb::handle given) {
  Sketches sketches;
  for (const auto& [call, values] : nb::cast<nb::dict>(given)) {
    const auto rows = nb::cast<Tensor<float>>(values);
    sketches.push_back({nb::cast<Call>(call),
                        Shape(rows.shape_ptr(), rows.shape_ptr() + rows.ndim() - 1),
                        values_of(rows)});
  }
  return sketches;
}

std::optional<Sketches> unless_refused(nb::handle given) {
  return given.is_none() ? std::nullopt : std::optional(sketches_of(given));
}

class PythonTrials final : public Trials {
 public:
  PythonTrials(KnownLayouts& known, nb::object self)
      : tokens(known, *this), self_(std::move(self)), masks_(masks_of(self_.attr("masks"))) {}

  [[nodiscard]] const Masks& masks() const override { return masks_; }
  [[nodiscard]] double rounding() const override {
    return nb::cast<double>(self_.attr("rounding"));
  }
  Sketches as_given() override { return sketches_of(self_.attr("as_given")()); }
  std::optional<Sketches> with_other_padding(bool is_sequence_first) override {
    return unless_refused(self_.attr("with_other_padding")(is_sequence_first));
  }
  std::optional<Sketches> with_some_other_padding(bool is_sequence_first) override {
    return unless_refused(self_.attr("with_some_other_padding")(is_sequence_first));
  }
  Sketches without_masks() override { return sketches_of(self_.attr("without_masks")()); }
  std::optional<Sketches> with_other_target() override {
    return unless_refused(self_.attr("with_other_target")());
  }
  Sketches disturbed(const std::map<Call, Flags>& added) override {
    const nb::dict given;
    for (const auto& [call, flags] : added) given[nb::cast(call)] = as_tensor(flags);
    return sketches_of(self_.attr("disturbed")(given));
  }

  RealTokens tokens;

 private:
  nb::object self_;
  Masks masks_;
};

void bind_search(nb::module_& module) {
  module.attr("SKETCH_WIDTH") = kSketchWidth;
  nb::enum_<Mask::Stream>(module, "Stream")
      .value("ONLY", Mask::Stream::only)
      .value("ENCODER", Mask::Stream::encoder)
      .value("DECODER", Mask::Stream::decoder);
  nb::class_<KnownLayouts>(module, "KnownLayouts")
      .def(nb::init())
      .def("__bool__", [](const KnownLayouts& self) { return !self.matches.empty(); });
  nb::class_<PythonTrials>(module, "RealTokens")
      .def(nb::init<KnownLayouts&, nb::object>(), nb::keep_alive<1, 2>())
      .def("learn", [](PythonTrials& self) { self.tokens.learn(); })
      .def("at", [](PythonTrials& self, const Call& call, const Shape& shape) {
        return as_tensor(self.tokens.at(call, shape));
      });
  module.def("real_outputs",
             [](nb::handle masks, const Shape& shape, bool decodes, bool is_batch_first) {
               return as_tensor(masks_of(masks).of_output(shape, decodes, is_batch_first));
             });
}

}  // namespace
}  // namespace dyt::padding

void dyt::python::bind_padding(nanobind::module_ module) { padding::bind_search(module); }
