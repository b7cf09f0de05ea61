// The graph, which Python's recorder fills, and the queries on it.
#include "graph/graph.hpp"

#include <nanobind/nanobind.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "areas.hpp"
#include "dyt/recipe.h"
#include "graph/embeddings.hpp"
#include "graph/readers.hpp"
#include "graph/roles.hpp"
#include "graph/streams.hpp"

// In the graph's own namespace, since the other bindings have a Shape and an Element too.
namespace dyt::graph {
namespace {

namespace nb = nanobind;

// Returns its id.
template <class Item>
std::int32_t append_to(std::vector<Item>& list, Item item) {
  list.push_back(std::move(item));
  return static_cast<std::int32_t>(list.size() - 1);
}

void bind_operators(const nb::module_& module) {
  nb::enum_<Element>(module, "Element")
      .value("REAL", Element::real)
      .value("INDEX", Element::index)
      .value("OTHER", Element::other);
  nb::enum_<Op>(module, "Op")
      .value("INPUT", Op::input)
      .value("CONSTANT", Op::constant)
      .value("OUTPUT", Op::output)
      .value("BLANK", Op::blank)
      .value("FILL", Op::fill)
      .value("COPY", Op::copy)
      .value("GATHER", Op::gather)
      .value("DROPOUT", Op::dropout)
      .value("NORM", Op::norm)
      .value("INLINE_NORM", Op::inline_norm)
      .value("LOOKUP", Op::lookup)
      .value("LINEAR", Op::linear)
      .value("PRODUCT", Op::product)
      .value("CONVOLUTION", Op::convolution)
      .value("ATTENTION", Op::attention)
      .value("SOFTMAX", Op::softmax)
      .value("MIXING", Op::mixing)
      .value("ROUTING", Op::routing)
      .value("ADD", Op::add)
      .value("WEIGHTED_ADD", Op::weighted_add)
      .value("MULTIPLY", Op::multiply)
      .value("DIVIDE", Op::divide)
      .value("POWER", Op::power)
      .value("INVERSE_ROOT", Op::inverse_root)
      .value("RECTIFIER", Op::rectifier)
      .value("SIGMOID", Op::sigmoid)
      .value("TANH", Op::tanh)
      .value("ERF", Op::erf)
      .value("ACTIVATION", Op::activation)
      .value("OTHER", Op::other);
}

void bind_parts(const nb::module_& module) {
  nb::class_<Module>(module, "Module")
      .def(nb::init<std::string, bool, bool, bool, bool>())
      .def_ro("name", &Module::name);
  nb::class_<Parameter>(module, "Parameter")
      .def(nb::init<std::string, ModuleId, Shape, Shape>())
      .def_ro("name", &Parameter::name)
      .def_ro("module", &Parameter::module);
  nb::class_<Region>(module, "Region")
      .def(nb::init<ParameterId, std::int64_t, Shape, Shape>())
      .def_ro("parameter", &Region::parameter)
      .def_ro("start", &Region::start)
      .def_ro("shape", &Region::shape)
      .def_ro("strides", &Region::strides);
  nb::class_<Edge>(module, "Edge")
      .def(nb::init<NodeId, Shape, Element, std::vector<Region>>())
      .def_ro("source", &Edge::source)
      .def_rw("value", &Edge::value)
      .def_rw("is_swapped", &Edge::is_swapped)
      .def_rw("is_rearranged", &Edge::is_rearranged);
  nb::class_<Node>(module, "Node")
      .def(nb::init<Op, std::string, CallId, std::vector<Edge>, bool, bool>());
  nb::class_<Graph>(module, "Graph")
      .def(nb::init<>())
      // Copies, since a list may grow while Python holds an item.
      .def_prop_ro("modules", [](const Graph& self) { return self.modules; })
      .def_prop_ro("parameters", [](const Graph& self) { return self.parameters; })
      .def("add_module", [](Graph& self, const Module& m) { return append_to(self.modules, m); })
      .def("add_parameter",
           [](Graph& self, const Parameter& p) { return append_to(self.parameters, p); })
      .def("add_node", [](Graph& self, const Node& node) { return append_to(self.nodes, node); })
      .def(
          "add_call",
          [](Graph& self, ModuleId of, std::optional<CallId> parent, std::optional<NodeId> first) {
            return append_to(self.calls, Call{of, parent, first, {}});
          },
          nb::arg("module"), nb::arg("parent").none(), nb::arg("argument").none())
      .def("end_call",
           [](Graph& self, CallId call, std::vector<NodeId> results, bool returns_tensor) {
             self.calls.at(call).returns_tensor = returns_tensor;
             self.calls.at(call).results = std::move(results);
           });
}

void bind_streams(nb::module_& module) {
  nb::class_<Linear>(module, "Linear")
      .def_ro("weight", &Linear::weight)
      .def_ro("is_transposed", &Linear::is_transposed)
      .def_ro("bias", &Linear::bias)
      .def_ro("inputs", &Linear::inputs)
      .def_ro("outputs", &Linear::outputs);
  nb::class_<Reader>(module, "Reader")
      .def_ro("linear", &Reader::linear)
      .def_ro("factor", &Reader::factor);
  nb::class_<FeedForward>(module, "FeedForward")
      .def_ro("first", &FeedForward::first)
      .def_ro("up", &FeedForward::up)
      .def_ro("norm", &FeedForward::norm);
  nb::class_<Writer>(module, "Writer")
      .def_ro("linear", &Writer::linear)
      .def_ro("factor", &Writer::factor)
      .def_ro("gains", &Writer::gains)
      .def_ro("is_swapped", &Writer::is_swapped)
      .def_ro("block", &Writer::block);
  nb::class_<Table>(module, "Table")
      .def_ro("weight", &Table::weight)
      .def_ro("rows", &Table::rows)
      .def_ro("factor", &Table::factor)
      .def_ro("is_shared", &Table::is_shared);
  nb::class_<StreamNorm>(module, "StreamNorm")
      .def_ro("module", &StreamNorm::module)
      .def_ro("readers", &StreamNorm::readers);
  nb::class_<Stage>(module, "Stage")
      .def_ro("writers", &Stage::writers)
      .def_ro("norms", &Stage::norms);
  nb::class_<Stream>(module, "Stream")
      .def_ro("is_post_norm", &Stream::is_post_norm)
      .def_ro("width", &Stream::width)
      .def_ro("stages", &Stream::stages)
      .def_ro("tables", &Stream::tables)
      .def_ro("entrance", &Stream::entrance);
  nb::class_<LoneNorm>(module, "LoneNorm")
      .def_ro("module", &LoneNorm::module)
      .def_ro("reason", &LoneNorm::reason);
  nb::class_<Streams>(module, "Streams")
      .def_ro("streams", &Streams::streams)
      .def_ro("others", &Streams::others);
  module.def("find_streams", [](const Graph& graph, const std::vector<ModuleId>& norms) {
    return find_streams(graph, norms);
  });
}

void bind_roles(nb::module_& module) {
  nb::class_<NormRole>(module, "NormRole")
      .def_ro("module", &NormRole::module)
      .def_prop_ro(
          "role",
          [](const NormRole& self) { return dyt_role_name(static_cast<dyt_role>(self.role)); })
      .def_ro("depth", &NormRole::depth)
      .def_ro("reads_tokens", &NormRole::reads_tokens);
  nb::class_<AddedPositions>(module, "AddedPositions")
      .def_ro("parameter", &AddedPositions::parameter)
      .def_ro("running", &AddedPositions::running);
  nb::class_<Embedding>(module, "Embedding")
      .def_ro("module", &Embedding::module)
      .def_ro("looks_up_tokens", &Embedding::looks_up_tokens)
      .def_ro("is_rescaled", &Embedding::is_rescaled)
      .def_ro("positions", &Embedding::positions);
  nb::class_<EmbeddingGroup>(module, "EmbeddingGroup")
      .def_ro("embeddings", &EmbeddingGroup::embeddings)
      .def_ro("norms", &EmbeddingGroup::norms);
  nb::class_<Roles>(module, "Roles")
      .def_ro("norms", &Roles::norms)
      .def_ro("embedding_groups", &Roles::embedding_groups)
      .def_ro("inline_norms", &Roles::inline_norms);
  module.def("find_roles", find_roles);
  module.def("lies_on_a_stream", [](const std::string& name) {
    dyt_role role = 0;
    while (dyt_role_name(role) != nullptr && name != dyt_role_name(role)) ++role;
    return lies_on_a_stream(static_cast<Role>(role));
  });
}

void bind_readers(const nb::module_& module) {
  nb::class_<Product>(module, "Product")
      .def_ro("caller", &Product::caller)
      .def_ro("weights", &Product::weights)
      .def_ro("biases", &Product::biases);
  nb::class_<NormReaders>(module, "NormReaders")
      .def_ro("has_run", &NormReaders::has_run)
      .def_ro("obstacle", &NormReaders::obstacle)
      .def_ro("products", &NormReaders::products)
      .def_ro("holders", &NormReaders::holders);
  nb::class_<Readers>(module, "Readers")
      .def(nb::init<std::set<ModuleId>>())
      .def("add", &Readers::add)
      .def("refuse", &Readers::refuse)
      .def("of", &Readers::of)
      .def("callers_reading", &Readers::callers_reading)
      .def("obstacle_to", &Readers::obstacle_to);
}

}  // namespace
}  // namespace dyt::graph

void dyt::python::bind_graph(nanobind::module_ module) {
  graph::bind_operators(module);
  graph::bind_parts(module);
  graph::bind_streams(module);
  graph::bind_roles(module);
  graph::bind_readers(module);
}
