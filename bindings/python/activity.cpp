#include "dyt/activity.h"

#include <nanobind/nanobind.h>

#include <utility>

#include "areas.hpp"
#include "dyt/base.hpp"
#include "tensor.hpp"

namespace dyt::python {

void bind_activity(nb::module_ module) {
  nb::class_<dyt_activity>(std::move(module), "Activity")
      .def("__init__", [](dyt_activity* self) { new (self) dyt_activity{}; })
      .def("add",
           [](dyt_activity& self, nb::handle x, double alpha, double shift) {
             const Matrix rows = matrix(x, "x");
             check(dyt_activity_add(&self, rows.shape, rows.tensor, alpha, shift));
           })
      .def_ro("count", &dyt_activity::count)
      .def_ro("non_finite", &dyt_activity::non_finite)
      .def_ro("mean", &dyt_activity::mean)
      .def_prop_ro("std", [](const dyt_activity& self) { return dyt_activity_std(&self); })
      .def_prop_ro("saturated_share",
                   [](const dyt_activity& self) { return dyt_activity_saturated_share(&self); });
}

}  // namespace dyt::python
