#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <tuple>

#include "areas.hpp"
#include "measures/held_out.hpp"
#include "measures/labelled.hpp"
#include "measures/verdict.hpp"
#include "tensor.hpp"

namespace dyt::python {
namespace {

using measures::Comparison;
using measures::Measure;
using Numbers = const std::vector<double>&;
using WordNumbers = const std::vector<std::int64_t>&;

template <class T, std::size_t kAxes>
using Array = nb::ndarray<const T, nb::ndim<kAxes>, nb::c_contig, nb::device::cpu>;

auto all_of(const auto& array) { return std::span(array.data(), array.size()); }

Measure measure_named(std::string_view name) {
  const auto* found = std::ranges::find(measures::kMeasures, name, &measures::About::name);
  if (found == measures::kMeasures.end()) throw std::invalid_argument("there is no such measure");
  return static_cast<Measure>(found - measures::kMeasures.begin());
}

// The results go into JSON, which has no NaN.
nb::object finite(double value) { return std::isfinite(value) ? nb::cast(value) : nb::none(); }

nb::object ends_of(const measures::Interval& interval) {
  if (!std::isfinite(interval.low) || !std::isfinite(interval.high)) return nb::none();
  return nb::cast(std::vector{interval.low, interval.high});
}

nb::dict figures_of(const measures::Paired& paired) {
  nb::dict figures;
  for (const auto& [side, estimate] :
       {std::pair("original", paired.original), std::pair("converted", paired.converted),
        std::pair("difference", paired.difference)}) {
    figures[side] = finite(estimate.value);
    figures[(std::string(side) + "_interval").c_str()] = ends_of(estimate.interval);
  }
  return figures;
}

nb::dict summary_of(const Comparison& comparison, std::string_view name) {
  const measures::Summary summary = comparison.summary(measure_named(name));
  nb::dict figures;
  figures["mean"] = finite(summary.mean);
  figures["interval"] = ends_of(summary.interval);
  figures["median"] = finite(summary.median);
  figures["worst"] = finite(summary.worst);
  return figures;
}

void add_outputs(Comparison& comparison, const Array<float, 3>& converted,
                 const Array<float, 3>& original, const Array<bool, 2>& scored,
                 const std::optional<Array<std::int64_t, 2>>& targets) {
  const auto size = [&](std::size_t axis) { return original.shape_ptr()[axis]; };
  if (!std::equal(original.shape_ptr(), original.shape_ptr() + 3, converted.shape_ptr())) {
    throw std::invalid_argument("both outputs must have the same shape");
  }
  comparison.add({all_of(converted), all_of(original), all_of(scored), size(0), size(1), size(2),
                  targets ? all_of(*targets) : std::span<const std::int64_t>()},
                 torch_executor());
}

std::pair<std::string_view, std::string> judged(
    const Comparison& comparison, const std::optional<std::string>& doubt,
    const std::vector<std::tuple<std::string, const Comparison*, bool>>& stress_tests,
    const std::vector<std::pair<std::string, std::vector<double>>>& uses) {
  measures::Evidence evidence{doubt, {}, {}};
  for (const auto& [name, test, is_ordinary] : stress_tests) {
    if (test == nullptr) throw std::invalid_argument("a stress test needs its comparison");
    evidence.stress_tests.push_back({name, test, is_ordinary});
  }
  for (const auto& [name, subset] : uses) evidence.uses.push_back({name, subset});
  const auto [verdict, reason] = measures::judge(comparison, evidence);
  return {measures::name_of(verdict), reason};
}

void bind_comparison(const nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Comparison>(module, "Comparison")
      .def(nb::init<measures::Kind, std::vector<std::string>>())
      .def("add", add_outputs, "converted"_a, "original"_a, "scored"_a, "targets"_a.none())
      .def("add_text",
           [](Comparison& self, WordNumbers converted, WordNumbers original) {
             self.add_text({converted, original});
           })
      .def_prop_ro("examples", &Comparison::examples)
      .def_prop_ro("distances", &Comparison::distances)
      .def_prop_ro("total_distance", &Comparison::total_distance)
      .def_prop_ro("is_fair_on_average", measures::is_fair_on_average)
      .def_prop_ro("measures",
                   [](const Comparison& self) {
                     std::vector<std::string_view> names;
                     for (const Measure each : self.measures()) names.push_back(about(each).name);
                     return names;
                   })
      .def_prop_ro("fair_limit",
                   [](const Comparison& self) {
                     const measures::Limits own = self.limits().at(0);
                     return distance(own.measure, own.fair);
                   })
      .def_prop_ro("runaway",
                   [](const Comparison& self) {
                     const Measure measure = runaway_limits(self).value().measure;
                     return std::pair(about(measure).name, finite(self.worst(measure)));
                   })
      .def("mean", [](const Comparison& self,
                      std::string_view name) { return finite(self.mean(measure_named(name))); })
      .def("summary", summary_of)
      .def("values", [](const Comparison& self,
                        std::string_view name) { return self.values(measure_named(name)); })
      .def("totals",
           [](const Comparison& self, std::string_view name) {
             const auto& [amounts, counts] = self.totals(measure_named(name));
             return std::pair(amounts, counts);
           })
      .def("answers",
           [](const Comparison& self, std::int64_t example) {
             const auto& [converted, original] = self.answers(example);
             return std::pair(converted, original);
           })
      .def("worst_first", &Comparison::worst_first)
      .def("judge", judged, "doubt"_a.none(), "stress_tests"_a, "uses"_a);
}

}  // namespace

void bind_measures(nb::module_ module) {
  using measures::Kind;
  module.attr("HELD_OUT_ONE_IN") = measures::kHeldOutOneIn;
  module.attr("MOST_HELD_OUT") = measures::kMostHeldOut;
  module.attr("MOST_HELD_OUT_PICTURES") = measures::kMostHeldOutPictures;
  module.attr("HELD_OUT_WINDOWS") = measures::kHeldOutWindows;
  module.attr("ENOUGH_TOKENS") = measures::kEnoughTokens;
  module.attr("ENOUGH_LONG_TEXTS") = measures::kEnoughLongTexts;
  module.attr("VALIDATION_ONE_IN") = measures::kValidationOneIn;
  module.attr("MOST_VALIDATED") = measures::kMostValidated;
  module.attr("VALIDATION_BATCHES") = measures::kValidationBatches;
  nb::enum_<Kind>(module, "Kind")
      .value("NEXT_TOKEN", Kind::next_token)
      .value("DISTRIBUTION", Kind::distribution)
      .value("CLASSES", Kind::classes)
      .value("LABELS", Kind::labels)
      .value("ENTITIES", Kind::entities)
      .value("SPAN", Kind::span)
      .value("SCORE", Kind::score)
      .value("EMBEDDING", Kind::embedding)
      .value("TEXT", Kind::text)
      .value("TRANSCRIPT", Kind::transcript)
      .value("VALUES", Kind::values);
  const nb::dict titles;
  for (const measures::About& each : measures::kMeasures) titles[nb::cast(each.name)] = each.title;
  module.attr("TITLES") = titles;
  module.attr("FEWEST_FOR_AN_INTERVAL") = measures::kFewestForAnInterval;
  bind_comparison(module);

  module.def("distance", [](std::string_view name, double value) {
    return distance(measure_named(name), value);
  });
  module.def("edit_distance",
             [](WordNumbers from, WordNumbers to) { return measures::edit_distance(from, to); });
  module.def("paired_rate", [](Numbers original, Numbers converted, Numbers counts) {
    return figures_of(measures::paired_rate(original, converted, counts));
  });
  module.def("paired_perplexity", [](Numbers original, Numbers converted, Numbers counts) {
    return figures_of(measures::paired_perplexity(original, converted, counts));
  });
  module.def("paired_accuracy", [](Numbers original, Numbers converted) {
    return figures_of(measures::paired_accuracy(original, converted));
  });
  module.def("paired_rank_correlation", [](Numbers original, Numbers converted, Numbers labels) {
    return figures_of(measures::paired_rank_correlation(original, converted, labels));
  });
}

}  // namespace dyt::python
