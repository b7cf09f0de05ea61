// Each fills one submodule of dyt._core.
#pragma once

#include <nanobind/nanobind.h>

namespace dyt::python {

void bind_activity(nanobind::module_ module);
void bind_converter(nanobind::module_ module);
void bind_export(nanobind::module_ module);
void bind_fit(nanobind::module_ module);
void bind_graph(nanobind::module_ module);
void bind_layer(nanobind::module_ module);
void bind_measures(nanobind::module_ module);
void bind_padding(nanobind::module_ module);
void bind_recipe(nanobind::module_ module);

}  // namespace dyt::python
