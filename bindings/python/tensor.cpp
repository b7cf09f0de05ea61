#include "tensor.hpp"

#include <dlfcn.h>

#include <string>

#include "shim.hpp"

namespace dyt::python {
namespace {

using ParallelFor = std::int32_t (*)(std::int64_t begin, std::int64_t end, std::int64_t grain,
                                     dyt_task task, void* closure);

// These live as long as the process.
const DLPackExchangeAPI* exchange = nullptr;
void* torch_library = nullptr;
ParallelFor torch_parallel_for = nullptr;
PyObject* tensor_type = nullptr;
PyObject* parameter_type = nullptr;

const DLPackExchangeAPI* find_exchange(nb::handle type) {
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (capsule.is_none()) throw nb::import_error("dyt needs torch 2.10 or newer");
  void* address = PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api");
  if (address == nullptr) throw nb::python_error();
  auto* header = static_cast<DLPackExchangeAPIHeader*>(address);
  while (header != nullptr && header->version.major != DLPACK_MAJOR_VERSION) {
    header = header->prev_api;
  }
  const auto* api = reinterpret_cast<const DLPackExchangeAPI*>(header);
  if (api == nullptr || api->dltensor_from_py_object_no_sync == nullptr) {
    throw nb::import_error("this torch lacks version 1 of DLPack's exchange API; upgrade dyt");
  }
  return api;
}

// torch._C is loaded already, and dlsym searches the libraries that it depends on.
void* find_library(nb::handle torch) {
  const nb::bytes path(
      nb::module_::import_("os").attr("fsencode")(torch.attr("_C").attr("__file__")));
  return dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
}

std::optional<dyt_dtype> dtype_of(DLDataType type) {
  if (type.code == kDLBfloat && type.bits == 16) return DYT_BFLOAT16;
  if (type.code != kDLFloat) return std::nullopt;
  if (type.bits == 32) return DYT_FLOAT32;
  if (type.bits == 16) return DYT_FLOAT16;
  if (type.bits == 64) return DYT_FLOAT64;
  return std::nullopt;
}

// Released storage is at address 0, so a view into it has its own offset for an address. That is
// lower than most systems put any memory, which spares them the question.
bool is_released(nb::handle tensor, const View& view) {
  const auto address = reinterpret_cast<std::uintptr_t>(view.data);
  return address < (std::uint64_t{1} << 40) && view.numel() > 0 &&
         address == nb::cast<std::size_t>(tensor.attr("storage_offset")()) * view.element_size();
}

bool is_negative_view(nb::handle tensor) {
  if (const std::optional<bool> known = shim::is_neg(tensor)) return *known;
  static const nb::handle is_neg = nb::object(nb::handle(tensor_type).attr("is_neg")).release();
  const nb::object answer = nb::steal(PyObject_CallOneArg(is_neg.ptr(), tensor.ptr()));
  if (!answer.is_valid()) throw nb::python_error();
  return answer.ptr() == Py_True;
}

}  // namespace

void connect_to_torch() {
  const nb::module_ torch = nb::module_::import_("torch");
  tensor_type = torch_attribute("Tensor").ptr();
  parameter_type = nb::object(torch.attr("nn").attr("Parameter")).release().ptr();
  exchange = find_exchange(tensor_type);
  torch_library = find_library(torch);
  torch_parallel_for = reinterpret_cast<ParallelFor>(torch_symbol("torch_parallel_for"));
  if (torch_parallel_for == nullptr) {
    throw nb::import_error("torch_parallel_for is missing from this torch");
  }
}

void* torch_symbol(const char* name) {
  return torch_library != nullptr ? dlsym(torch_library, name) : nullptr;
}

nb::handle torch_attribute(const char* name) {
  return nb::object(nb::module_::import_("torch").attr(name)).release();
}

const dyt_executor* torch_executor() {
  static constexpr dyt_executor executor{
      [](void*, std::int64_t count, dyt_task task, void* closure) {
        return torch_parallel_for(0, count, 1, task, closure);
      },
      nullptr};
  return &executor;
}

dyt_cuda_stream torch_stream(std::int32_t device) {
  void* handle = nullptr;
  if (exchange->current_work_stream(kDLCUDA, device, &handle) != 0) throw nb::python_error();
  return {device, handle};
}

std::int64_t View::numel() const {
  std::int64_t count = 1;
  for (const std::int64_t size : sizes) count *= size;
  return count;
}

bool View::dense(std::size_t first) const {
  std::int64_t expected = 1;
  for (std::size_t axis = sizes.size(); axis-- > first;) {
    if (sizes[axis] > 1 && strides[axis] != expected) return numel() == 0;
    expected *= sizes[axis];
  }
  return true;
}

std::optional<View> try_view(nb::handle tensor) {
  // Filled where it is returned: a copy of fields that were just written stalls the processor.
  std::optional<View> found;
  const PyObject* type = tensor.type().ptr();
  if (type != tensor_type && type != parameter_type) return found;
  DLTensor raw;
  if (exchange->dltensor_from_py_object_no_sync(tensor.ptr(), &raw) != 0) {
    PyErr_Clear();
    return found;
  }
  const std::optional<dyt_dtype> dtype = dtype_of(raw.dtype);
  const bool on_gpu = raw.device.device_type == kDLCUDA;
  if ((raw.device.device_type != kDLCPU && !on_gpu) || !dtype) return found;
  const auto rank = static_cast<std::size_t>(raw.ndim);
  View& view = found.emplace();
  view.dtype = *dtype;
  view.sizes = {raw.shape, rank};
  view.strides = {raw.strides, rank};
  if (on_gpu) view.gpu = raw.device.device_id;
  if (raw.data != nullptr) {
    view.data = static_cast<char*>(raw.data) + raw.byte_offset;
  } else if (view.numel() > 0) {
    found.reset();
  }
  return found;
}

std::optional<View> try_read(nb::handle tensor) {
  std::optional<View> found = try_view(tensor);
  if (found && (is_released(tensor, *found) || is_negative_view(tensor))) found.reset();
  return found;
}

View view_on_any_device(nb::handle tensor, const char* name) {
  if (const std::optional<View> found = try_view(tensor)) return *found;
  throw nb::type_error((std::string(name) + " must be a plain floating-point tensor").c_str());
}

View view(nb::handle tensor, const char* name) {
  const std::optional<View> found = try_view(tensor);
  if (found && !found->gpu && !is_released(tensor, *found)) return *found;
  throw nb::type_error((std::string(name) + " must be a plain floating-point CPU tensor").c_str());
}

nb::object empty_like(nb::handle tensor, const View& view) {
  static const nb::handle in_python = torch_attribute("empty_like");
  if (!view.gpu && view.numel() > 0) {
    if (nb::object made = shim::empty_on_cpu(view); made.is_valid()) return made;
  }
  return in_python(tensor);
}

Matrix matrix(nb::handle tensor, const char* name) {
  const View found = view(tensor, name);
  if (found.sizes.empty() || !found.dense()) {
    throw nb::value_error((std::string(name) + " must be contiguous, with an axis").c_str());
  }
  const std::int64_t width = found.sizes.back();
  return {{found.data, width, found.dtype}, {width > 0 ? found.numel() / width : 0, width, 1}};
}

dyt_squash squash_named(nb::handle name) {
  std::string known;
  for (dyt_squash squash = 0; squash < DYT_SQUASH_COUNT && PyUnicode_Check(name.ptr()); ++squash) {
    if (PyUnicode_CompareWithASCIIString(name.ptr(), dyt_squash_name(squash)) == 0) return squash;
  }
  for (dyt_squash squash = 0; squash < DYT_SQUASH_COUNT; ++squash) {
    known.append(squash > 0 ? ", " : "").append(dyt_squash_name(squash));
  }
  throw nb::value_error(
      ("squash must be one of " + known + ", but is " + nb::repr(name).c_str()).c_str());
}

}  // namespace dyt::python
