#include "dyt/fit.hpp"

#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include "areas.hpp"
#include "tensor.hpp"

namespace dyt::python {
namespace {

Input rows_of(const Matrix& matrix) {
  const std::int64_t stride = matrix.tensor.row_stride;
  if (matrix.tensor.dtype != DYT_FLOAT32) throw nb::type_error("a curve takes float32 tensors");
  return {static_cast<const float*>(matrix.tensor.data), stride};
}

void add(Curve& curve, nb::handle x) {
  const Matrix input = matrix(x, "x");
  curve.add({input.shape.rows, input.shape.channels}, rows_of(input),
            {.executor = torch_executor()});
}

}  // namespace

void bind_fit(nb::module_ module) {  // NOLINT(performance-unnecessary-value-param)
  nb::class_<CurveSummary>(module, "Summary")
      .def_ro("tokens", &CurveSummary::tokens)
      .def_ro("std", &CurveSummary::std)
      .def_ro("line_slope", &CurveSummary::line_slope)
      .def_ro("line_offset", &CurveSummary::line_offset)
      .def_ro("line_error", &CurveSummary::line_error)
      .def_ro("sigma_min", &CurveSummary::sigma_min)
      .def_ro("sigma_p05", &CurveSummary::sigma_p05)
      .def_ro("sigma_median", &CurveSummary::sigma_median)
      .def_ro("sigma_p95", &CurveSummary::sigma_p95)
      .def_ro("sigma_max", &CurveSummary::sigma_max);
  nb::class_<ChannelSizes>(module, "ChannelSizes")
      .def_ro("rms", &ChannelSizes::rms)
      .def_ro("peak", &ChannelSizes::peak);
  nb::class_<CurveShape>(module, "Shape")
      .def_ro("alpha", &CurveShape::alpha)
      .def_ro("gain", &CurveShape::gain)
      .def_ro("offset", &CurveShape::offset)
      .def_ro("error", &CurveShape::error)
      .def_ro("saturated", &CurveShape::saturated)
      .def_ro("bend", &CurveShape::bend);

  nb::class_<Curve>(module, "Curve")
      .def("__init__",
           [](Curve* self, bool centred, std::int64_t channels, double eps) {
             new (self) Curve(centred ? Norm::layernorm : Norm::rmsnorm, channels, eps);
           })
      .def("add", add)
      .def("summary", &Curve::summary)
      .def("channels", &Curve::channels)
      .def("fit_shape", [](const Curve& curve, nb::handle squash) {
        return curve.fit_shape(Squash{squash_named(squash)});
      });
}

}  // namespace dyt::python
