// The converter, with Python objects as its front end. Each has the methods of the C++ interface.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <utility>

#include "areas.hpp"
#include "convert/choice.hpp"
#include "convert/convert.hpp"
#include "convert/data.hpp"
#include "tensor.hpp"

namespace dyt::python {
namespace {

namespace core = converter;
using core::Index;

// The same memory, which the tensor keeps alive.
nb::object as_tensor(const core::Matrix& matrix) {
  if (matrix.data() == nullptr) return nb::none();
  auto owned = std::make_unique<core::Matrix>(matrix);
  const nb::capsule owner(owned.get(),
                          [](void* each) noexcept { delete static_cast<core::Matrix*>(each); });
  const core::Matrix& kept = *owned.release();
  const auto sizes = {static_cast<std::size_t>(kept.rows()),
                      static_cast<std::size_t>(kept.columns())};
  return nb::ndarray<nb::pytorch, float>(kept.data(), sizes, owner, {kept.stride(), 1}).cast();
}

nb::object as_tensor(const core::Factor& factor) {
  const nb::object tensor = as_tensor(factor.matrix);
  return factor.is_transposed ? nb::object(tensor.attr("T")) : tensor;
}

core::Vector as_vector(nb::handle tensor) {
  const auto values = nb::cast<nb::ndarray<const float, nb::c_contig, nb::device::cpu>>(tensor);
  return {values.data(), values.data() + values.size()};
}

class PythonAlgebra final : public core::Algebra {
 public:
  explicit PythonAlgebra(nb::handle self) : self_(self) {}

  void multiply(const core::Factor& a, const core::Factor& b, const core::Matrix& result,
                bool adds) override {
    self_.attr("multiply")(as_tensor(a), as_tensor(b), as_tensor(result), adds);
  }
  void add_gram(const core::Matrix& x, const core::Matrix& sums) override {
    self_.attr("add_gram")(as_tensor(x), as_tensor(sums));
  }
  bool solve(const core::Matrix& a, const core::Matrix& b) override {
    return nb::cast<bool>(self_.attr("solve")(as_tensor(a), as_tensor(b)));
  }
  core::Vector eigen(const core::Matrix& a) override {
    return as_vector(self_.attr("eigen")(as_tensor(a)));
  }
  void orthonormalise(const core::Matrix& rows) override {
    self_.attr("orthonormalise")(as_tensor(rows));
  }
  [[nodiscard]] const dyt_executor* executor() const override { return torch_executor(); }

 private:
  nb::handle self_;
};

class PythonPasses final : public core::Passes {
 public:
  explicit PythonPasses(nb::object self) : self_(std::move(self)) {}

  std::optional<core::Stop> advance() override {
    return nb::cast<std::optional<core::Stop>>(self_.attr("advance")());
  }
  void input(const core::Matrix& rows) override { self_.attr("input")(as_tensor(rows)); }
  void original_input(const core::Matrix& rows) override {
    self_.attr("original_input")(as_tensor(rows));
  }
  void operand(core::ParameterId weight, bool is_swapped, const core::Matrix& rows) override {
    self_.attr("operand")(weight, is_swapped, as_tensor(rows));
  }
  core::Vector sensitivities() override { return as_vector(self_.attr("sensitivities")()); }
  void set_layer(core::ModuleId norm, const core::Dyt& layer) override {
    self_.attr("set_layer")(norm, core::Dyt(layer));
  }
  void set_output(const core::Matrix& rows) override { self_.attr("set_output")(as_tensor(rows)); }

 private:
  nb::object self_;
};

class PythonModel final : public core::Model {
 public:
  PythonModel(nb::handle self, const graph::Graph& graph, std::vector<core::Norm> norms)
      : self_(self), graph_(graph), norms_(std::move(norms)) {}

  [[nodiscard]] const graph::Graph& graph() const override { return graph_; }
  [[nodiscard]] const std::vector<core::Norm>& norms() const override { return norms_; }

  std::unique_ptr<core::Passes> start(core::Batches batches,
                                      const std::vector<graph::Stream>& streams) override {
    return std::make_unique<PythonPasses>(
        self_.attr("start")(batches == core::Batches::few, std::vector(streams)));
  }
  void read(core::ParameterId parameter, const core::Matrix& values) override {
    self_.attr("read")(parameter, as_tensor(values));
  }
  void write(core::ParameterId parameter, const core::Matrix& values) override {
    self_.attr("write")(parameter, as_tensor(values));
  }
  void write(const graph::Linear& layer, const core::Affine& values) override {
    self_.attr("write_layer")(graph::Linear(layer), core::Affine(values));
  }
  void remember(Index number, const core::Matrix& result) override {
    self_.attr("remember")(number, as_tensor(result));
  }
  bool recall(Index number, const core::Matrix& result) override {
    return nb::cast<bool>(self_.attr("recall")(number, as_tensor(result)));
  }

 private:
  nb::handle self_;
  const graph::Graph& graph_;
  std::vector<core::Norm> norms_;
};

template <class Owner>
auto tensor_at(core::Matrix Owner::*member) {
  return [member](const Owner& owner) { return as_tensor(owner.*member); };
}

void bind_inputs(const nb::module_& module) {
  nb::class_<core::Norm>(module, "Norm")
      .def("__init__", [](core::Norm* self, core::ModuleId id, bool is_centred, double eps,
                          nb::handle weight, nb::handle bias, bool is_kept, bool needs_stream) {
        new (self) core::Norm{id,      is_centred,  eps, as_vector(weight), as_vector(bias),
                              is_kept, needs_stream};
      });
  nb::class_<core::Stop>(module, "Stop").def(nb::init<core::ModuleId, bool, Index, Index, Index>());
  nb::class_<core::Options>(module, "Options")
      .def(
          "__init__",
          [](core::Options* self, bool carries, nb::handle squash, nb::handle like,
             bool uses_streams, bool shrinks, bool evens_channels, bool refits) {
            new (self) core::Options{
                carries ? core::Method::carrier : core::Method::curve,
                Squash{squash_named(squash)},
                like.is_none() ? std::nullopt : std::optional(view(like, "like").dtype),
                uses_streams,
                shrinks,
                evens_channels,
                refits};
          },
          nb::arg("carries"), nb::arg("squash"), nb::arg("like").none(), nb::arg("uses_streams"),
          nb::arg("shrinks"), nb::arg("evens_channels") = false, nb::arg("refits") = true);
}

void bind_results(const nb::module_& module) {
  nb::class_<core::Affine>(module, "Affine")
      .def_prop_ro("weight", tensor_at(&core::Affine::weight))
      .def_ro("bias", &core::Affine::bias);
  nb::class_<core::Dyt>(module, "Dyt")
      .def_ro("alpha", &core::Dyt::alpha)
      .def_ro("shift", &core::Dyt::shift)
      .def_ro("weight", &core::Dyt::weight)
      .def_ro("bias", &core::Dyt::bias);
  nb::class_<core::Slope>(module, "Slope")
      .def_ro("alpha", &core::Slope::alpha)
      .def_ro("gain", &core::Slope::gain)
      .def_ro("shift", &core::Slope::shift);
  using core::CarriedStream;
  nb::class_<CarriedStream>(module, "CarriedStream")
      .def_ro("stream", &CarriedStream::stream)
      .def_ro("is_centred", &CarriedStream::is_centred)
      .def_ro("eps", &CarriedStream::eps)
      .def_prop_ro("encode", tensor_at(&CarriedStream::encode))
      .def_ro("entrance", &CarriedStream::entrance)
      .def_ro("squares", &CarriedStream::squares)
      .def_prop_ro("decode", tensor_at(&CarriedStream::decode))
      .def_ro("kept", &CarriedStream::kept)
      .def_ro("exit", &CarriedStream::exit)
      .def_prop_ro("channel_scales", tensor_at(&CarriedStream::channel_scales));
  nb::class_<core::EvenStream>(module, "EvenStream")
      .def_ro("stream", &core::EvenStream::stream)
      .def_prop_ro("encode", tensor_at(&core::EvenStream::encode))
      .def_ro("exit", &core::EvenStream::exit);
  nb::class_<core::Conversion>(module, "Conversion")
      .def_ro("layers", &core::Conversion::layers)
      .def_ro("carried", &core::Conversion::carried)
      .def_ro("evened", &core::Conversion::evened)
      .def_ro("streams", &core::Conversion::streams);
}

void bind_data(nb::module_& module) {
  module.def("tokens_wanted", [](const std::vector<graph::Stream>& streams, bool carries) {
    return core::tokens_wanted(streams, carries ? core::Method::carrier : core::Method::curve);
  });
  module.def("most_tokens", core::most_tokens);
  module.def("stride_of_few", core::stride_of_few);
  module.def("is_running_text", core::is_running_text);
  nb::class_<core::Texts>(module, "Texts")
      .def_ro("ids", &core::Texts::ids)
      .def_ro("length", &core::Texts::length)
      .def_ro("is_among_few", &core::Texts::is_among_few);
  module.def("more_texts", [](const std::vector<std::int64_t>& tokens, Index longest,
                              Index vocabulary, Index positions) {
    return core::more_texts(tokens, longest, vocabulary, positions);
  });
}

}  // namespace

void bind_converter(nb::module_ module) {  // NOLINT(performance-unnecessary-value-param)
  const nb::exception<core::Unsuitable> unsuitable(module, "Unsuitable", PyExc_ValueError);
  bind_inputs(module);
  bind_results(module);
  module.def("plan", core::plan);
  bind_data(module);
  module.def("beats", core::beats);
  module.def("is_in_doubt", core::is_in_doubt);
  module.def("prefers_second", core::prefers_second);
  module.def("prefers_carrier", core::prefers_carrier);
  module.attr("BATCHES_FOR_ROUGH_CURVES") = core::kBatchesForRoughCurves;
  module.def("convert", [](nb::handle front_end, nb::handle algebra, const graph::Graph& graph,
                           std::vector<core::Norm> norms, core::Options options,
                           std::function<void(Index)> progress) {
    PythonModel model(front_end, graph, std::move(norms));
    PythonAlgebra products(algebra);
    options.progress = std::move(progress);
    return core::convert(model, products, options);
  });
}

}  // namespace dyt::python
