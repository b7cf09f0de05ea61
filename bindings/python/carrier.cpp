#include "dyt/carrier.hpp"

#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include <span>
#include <string>

#include "areas.hpp"
#include "tensor.hpp"

namespace dyt::python {
namespace {

using carrier::Layer;
using carrier::Settings;

template <class T>
std::span<T> values(nb::handle tensor, const char* name) {
  const View found = view(tensor, name);
  if (found.dtype != dtype_of<std::remove_const_t<T>> || !found.dense()) {
    const char* type = sizeof(T) == sizeof(float) ? "float32" : "float64";
    throw nb::type_error((std::string(name) + " must be contiguous " + type).c_str());
  }
  return {static_cast<T*>(found.data), static_cast<std::size_t>(found.numel())};
}

}  // namespace

void bind_carrier(nb::module_ module) {
  module.attr("PLAIN") = int{DYT_CARRIER_PLAIN};
  module.attr("MEASURING") = int{DYT_CARRIER_MEASURING};
  module.attr("WIDE") = int{DYT_CARRIER_WIDE};
  module.attr("SPARE_NEURONS") = int{DYT_CARRIER_SPARE_NEURONS};

  nb::class_<Settings>(module, "Settings")
      .def("__init__",
           [](Settings* self, nb::handle like, dyt_carrier_form form) {
             new (self) Settings(carrier::choose(view(like, "like").dtype, form));
           })
      .def_rw("flatness", &Settings::flatness)
      .def_rw("slack", &Settings::slack)
      .def_rw("shift", &Settings::shift)
      .def_rw("ridge", &Settings::ridge)
      .def_rw("noise", &Settings::noise)
      .def_rw("compensator", &Settings::compensator)
      .def_rw("copy", &Settings::copy)
      .def("balance", [](Settings& self, const std::vector<double>& spreads) {
        self = carrier::balanced(self, spreads);
      });

  nb::class_<Layer>(module, "Layer")
      .def("__init__",
           [](Layer* self, const Settings& settings, double spread, double sigma) {
             new (self) Layer(carrier::make_layer(settings, spread, sigma));
           })
      .def_ro("alpha", &Layer::alpha)
      .def_ro("gain", &Layer::gain)
      .def_ro("shift", &Layer::shift)
      .def("stretch", [](Layer& self, const Settings& settings,
                         double factor) { self = carrier::stretched(settings, self, factor); })
      .def("hinges",
           [](const Layer& self) {
             const auto [slopes, biases] = carrier::hinges(self);
             return std::vector<std::vector<double>>{{slopes.begin(), slopes.end()},
                                                     {biases.begin(), biases.end()}};
           })
      .def("to_offsets",
           [](const Layer& self, nb::handle sigmas) {
             const std::span data = values<double>(sigmas, "sigmas");
             check(dyt_carrier_offsets(&self, std::ssize(data), data.data(), data.data()));
           })
      .def("token_offsets",
           [](const Layer& self, nb::handle signal, nb::handle probe, nb::handle sigmas) {
             return carrier::token_offsets(
                 self, values<const float>(signal, "signal"), values<const float>(probe, "probe"),
                 values<const double>(sigmas, "sigmas"), torch_executor());
           });

  module.def("scales",
             [](const std::vector<double>& eigenvalues) { return carrier::scales(eigenvalues); });
}

}  // namespace dyt::python
