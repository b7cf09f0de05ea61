// The libtorch header's autograd node, as a Python module. It depends on torch's C++ ABI, so the
// wheel holds this source, and `dyt build-node` compiles it against the user's own torch.
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include <array>
#include <cstddef>
#include <optional>

#include "borrowed.hpp"
#include "dyt/base.hpp"

namespace {
const dyt::python::Borrowed* core = nullptr;
}

// NOLINTBEGIN(readability-identifier-naming)
#define dyt_form_forward core->forward
#define dyt_form_backward core->backward
#define dyt_form_workspace_size core->workspace_size
#define dyt_cuda_form_forward core->cuda_forward
#define dyt_cuda_form_backward core->cuda_backward
#define dyt_cuda_form_workspace_size core->cuda_workspace_size
#define dyt_cuda_architectures core->cuda_architectures
#define dyt_last_error core->last_error
// NOLINTEND(readability-identifier-naming)
#include "dyt/detail/torch_autograd.hpp"

namespace {

namespace ops = dyt::detail::libtorch;

// From here on the host's time is nothing, and dyt._core asks for huge pages.
constexpr std::size_t kLargestOnCpu = std::size_t{32} << 20;
constexpr std::int64_t kReleaseGilFrom = 16384;

std::optional<ops::Operands> operands_in(PyObject* const* arguments) {
  std::array<at::Tensor, 5> tensors;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (i > 1 && arguments[i] == Py_None) continue;
    if (!THPVariable_CheckExact(arguments[i])) return std::nullopt;
    const at::Tensor& tensor = tensors.at(i) = THPVariable_Unpack(arguments[i]);
    if (tensor.is_nested() || tensor.layout() != at::kStrided) return std::nullopt;
  }
  const auto& [x, alpha, weight, bias, shift] = tensors;
  // dyt._core reads rows with gaps between them in place.
  if (!x.is_contiguous()) return std::nullopt;
  return ops::Operands{x, alpha, weight, bias, shift};
}

// `given` is (normalized_shape, channels_first, squash). Nothing if it does not suit the operands.
std::optional<ops::Form> form_for(const ops::Operands& in, PyObject* given) {
  PyObject* sizes = PyTuple_GetItem(given, 0);
  PyObject* name = PyTuple_GetItem(given, 2);
  at::DimVector shape;
  for (Py_ssize_t axis = 0; axis < PyTuple_Size(sizes); ++axis) {
    shape.push_back(PyLong_AsLongLong(PyTuple_GetItem(sizes, axis)));
  }
  for (dyt_squash squash = 0; squash < DYT_SQUASH_COUNT && PyUnicode_Check(name); ++squash) {
    if (PyUnicode_CompareWithASCIIString(name, core->squash_name(squash)) != 0) continue;
    const ops::Form form{std::ssize(shape), PyTuple_GetItem(given, 1) == Py_True,
                         static_cast<dyt::Squash>(squash)};
    try {
      ops::check_operands(in, form, shape);
      return form;
    } catch (const c10::Error&) {  // Python names the fault.
      break;
    }
  }
  return std::nullopt;
}

// Takes the arguments of dyt._core.layer.forward, and like it returns None for those it cannot.
PyObject* apply(PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 6, "apply takes 6 arguments");
  const std::optional<ops::Operands> in = operands_in(arguments);
  if (!in || !ops::has_kernel(*in) || (in->x.is_cpu() && in->x.nbytes() >= kLargestOnCpu)) {
    Py_RETURN_NONE;
  }
  const std::optional<ops::Form> form = form_for(*in, arguments[5]);
  if (!form) Py_RETURN_NONE;
  std::optional<pybind11::gil_scoped_release> released;
  if (in->x.numel() >= kReleaseGilFrom) released.emplace();
  const at::Tensor y = ops::apply(*in, *form);
  released.reset();
  return THPVariable_Wrap(y);
  END_HANDLE_TH_ERRORS
}

PyObject* connect(PyObject* /*module*/, PyObject* capsule) {
  core = static_cast<const dyt::python::Borrowed*>(
      PyCapsule_GetPointer(capsule, dyt::python::kBorrowedName));
  if (core == nullptr) return nullptr;
  Py_RETURN_NONE;
}

}  // namespace

PyMODINIT_FUNC PyInit_dyt_node() {  // NOLINT(readability-identifier-naming)
  static std::array<PyMethodDef, 3> methods{{
      {"apply", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(apply)), METH_FASTCALL, {}},
      {"connect", connect, METH_O, {}},
      {},
  }};
  static PyModuleDef module{
      PyModuleDef_HEAD_INIT, "dyt_node", {}, -1, methods.data(), {}, {}, {}, {}};
  return PyModule_Create(&module);
}
