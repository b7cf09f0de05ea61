// dyt._core: one submodule for each area of the library.
#include <nanobind/nanobind.h>

#include "areas.hpp"
#include "dyt/base.h"
#include "tensor.hpp"

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace dyt::python;
  connect_to_torch();
  module.attr("version") = dyt_version();
  bind_activity(module.def_submodule("activity"));
  bind_converter(module.def_submodule("converter"));
  bind_export(module.def_submodule("export"));
  bind_fit(module.def_submodule("fit"));
  bind_graph(module.def_submodule("graph"));
  bind_layer(module.def_submodule("layer"));
  bind_measures(module.def_submodule("measures"));
  bind_padding(module.def_submodule("padding"));
  bind_recipe(module.def_submodule("recipe"));
}
