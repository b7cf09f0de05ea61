// An exported graph, which Python fills from ONNX's own, and the rules that rewrite it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "areas.hpp"
#include "export/fusion.hpp"
#include "export/litert.hpp"
#include "export/opsets.hpp"
#include "export/qdq.hpp"

// In the rules' own namespace, since the other bindings have a Shape and a Graph too.
namespace dyt::exporting {
namespace {

namespace nb = nanobind;
using Names = std::vector<std::string>;

// Both ways, the memory is shared, and each side keeps it alive.
template <class T>
Array<T> from_numpy(nb::handle array) {
  using Given = nb::ndarray<const T, nb::c_contig, nb::device::cpu>;
  const auto owner = std::make_shared<Given>(nb::cast<Given>(array));
  return {Shape(owner->shape_ptr(), owner->shape_ptr() + owner->ndim()),
          std::shared_ptr<const T>(owner, owner->data())};
}

template <class T>
nb::object to_numpy(const Array<T>& array) {
  auto owned = std::make_unique<Array<T>>(array);
  const nb::capsule owner(owned.get(),
                          [](void* each) noexcept { delete static_cast<Array<T>*>(each); });
  const Array<T>& kept = *owned.release();
  const std::vector<std::size_t> shape(kept.shape().begin(), kept.shape().end());
  return nb::ndarray<nb::numpy, const T>(kept.data(), shape.size(), shape.data(), owner,
                                         kept.strides().data())
      .cast();
}

nb::object to_numpy(const Constant& constant) {
  return std::visit([](const auto& array) { return to_numpy(array); }, constant);
}

void declare_value(Graph& graph, const std::string& name, std::uint8_t type,
                   const std::optional<Shape>& shape, const nb::object& load, bool is_input,
                   bool is_output) {
  Value value{name, static_cast<Type>(type), shape, nullptr, is_input, is_output};
  if (!load.is_none()) {
    value.load = [load, is_real = value.is_real()] {
      return is_real ? Constant(from_numpy<float>(load("float32")))
                     : Constant(from_numpy<Index>(load("int64")));
    };
  }
  graph.declare(std::move(value));
}

void declare_node(Graph& graph, const std::string& name, const std::string& op, const Names& inputs,
                  const Names& outputs, const Attributes& attributes) {
  const auto found = [&](const Names& names) {
    Values values;
    for (const std::string& each : names)
      values.push_back(each.empty() ? nullptr : graph.find(each));
    return values;
  };
  graph.declare(Node{name, op, found(inputs), found(outputs), attributes});
}

void bind_graph_of_export(const nb::module_& module) {
  using namespace nb::literals;
  constexpr auto borrowed = nb::rv_policy::reference_internal;
  nb::class_<Value>(module, "Value")
      .def_ro("name", &Value::name)
      .def_ro("shape", &Value::shape)
      .def_ro("is_output", &Value::is_output)
      .def_prop_ro("type", [](const Value& self) -> int { return self.type; })
      .def("constant", [](const Value& self) { return to_numpy(self.constant()); });
  nb::class_<Node>(module, "Node")
      .def_ro("name", &Node::name)
      .def_ro("op", &Node::op)
      .def_ro("inputs", &Node::inputs)
      .def_ro("outputs", &Node::outputs)
      .def_ro("attributes", &Node::attributes)
      .def_ro("is_new", &Node::is_new);
  nb::class_<Graph>(module, "Graph")
      .def(nb::init())
      .def("add_value", declare_value, "name"_a, "type"_a, "shape"_a.none(), "load"_a.none(),
           "is_input"_a, "is_output"_a)
      .def("add_node", declare_node)
      .def("nodes", &Graph::nodes, borrowed);
}

void bind_litert(nb::module_& module) {
  using litert::Model, litert::Operator, litert::Tensor;
  nb::class_<Tensor>(module, "Tensor")
      .def_ro("name", &Tensor::name)
      .def_ro("shape", &Tensor::shape)
      .def_ro("node", &Tensor::node)
      .def_ro("source", &Tensor::source)
      .def_ro("is_wide", &Tensor::is_wide)
      .def_prop_ro("limits", [](const Tensor& x) { return std::pair(x.limits.low, x.limits.high); })
      .def_prop_ro("values",
                   [](const Tensor& x) { return x.values ? to_numpy(*x.values) : nb::none(); })
      .def_prop_ro("dtype", [](const Tensor& x) {
        return std::array{"float32", "int32", "bool"}.at(static_cast<std::size_t>(x.element));
      });
  nb::class_<Operator>(module, "Operator")
      .def_ro("name", &Operator::name)
      .def_ro("inputs", &Operator::inputs)
      .def_ro("output", &Operator::output)
      .def_ro("options", &Operator::options);
  nb::class_<Model>(module, "LiteRtModel")
      .def("__init__",
           [](Model* self, Graph& graph, const Preparation& preparation) {
             new (self) Model(litert::translate(graph, preparation));
           })
      .def_ro("tensors", &Model::tensors)
      .def_ro("operators", &Model::operators)
      .def_ro("inputs", &Model::inputs)
      .def_ro("outputs", &Model::outputs)
      .def_ro("input_orders", &Model::input_orders);
}

nb::list as_json(const std::vector<LeftoverGroup>& groups) {
  nb::list found;
  for (const auto& [precision, reason, operators] : groups) {
    const nb::dict group, counts;
    for (const auto& [op, count] : operators) counts[op.c_str()] = count;
    group["precision"] = precision;
    group["operators"] = counts;
    group["reason"] = reason;
    found.append(group);
  }
  return found;
}

void bind_int8(nb::module_& module) {
  module.def("simplify", [](Graph& graph, const nb::callable& multiply) {
    simplify(graph, [&](const Reals& a, const Reals& b) {
      return from_numpy<float>(multiply(to_numpy(a), to_numpy(b)));
    });
  });
  module.def("watch_softmaxes", watch_softmaxes);
  nb::class_<Preparation>(module, "Preparation")
      .def(nb::init<Graph&, const Observations&, bool>())
      .def_prop_ro("wide_shares", &Preparation::wide_shares);
  module.def("watch_ranges", watch_ranges);
  module.def("plan_qdq",
             [](Graph& graph, const Preparation& preparation, const Observations& seen) {
               const QdqPlan plan = plan_qdq(graph, preparation, seen);
               const nb::dict ranges;
               for (const auto& [name, range] : plan.ranges)
                 ranges[name.c_str()] = nb::make_tuple(range.low, range.high);
               return nb::make_tuple(plan.nodes, ranges);
             });
  module.def("skip_needless_dequantising", skip_needless_dequantising);
  module.def("qdq_leftovers", [](Graph& graph, Graph& quantised) {
    return as_json(explain(graph, not_in_8_bits(quantised)));
  });
  module.def("explain_leftovers", [](Graph& graph, const std::vector<Names>& operators) {
    std::vector<Leftover> leftovers;
    leftovers.reserve(operators.size());
    for (const Names& each : operators) leftovers.push_back({each.at(0), each.at(1), each.at(2)});
    return as_json(explain(graph, leftovers));
  });
}

}  // namespace
}  // namespace dyt::exporting

void dyt::python::bind_export(nanobind::module_ module) {
  exporting::bind_graph_of_export(module);
  module.def("absorb_additions", exporting::absorb_additions);
  module.def("lower_to_opset", exporting::lower_to_opset);
  exporting::bind_int8(module);
  exporting::bind_litert(module);
}
