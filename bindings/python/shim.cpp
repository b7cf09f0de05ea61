#include "shim.hpp"

#include <array>
#include <cstdint>

namespace dyt::python::shim {
namespace {

using Code = std::int32_t;  // as a result, 0 for success

template <class... Arguments>
auto* function(const char* name) {
  return reinterpret_cast<Code (*)(Arguments...)>(torch_symbol(name));
}

void release(void* handle) {
  static auto* const destroy = function<void*>("aoti_torch_delete_tensor_object");
  destroy(handle);
}

// A handle points to a pointer to the tensor, and a Python tensor has such a one after its header.
void* own_handle(nb::handle tensor) { return tensor.ptr() + 1; }

}  // namespace

nb::object empty_on_cpu(const View& like) {
  using Sizes = const std::int64_t*;
  static auto* const empty =
      function<std::int64_t, Sizes, Sizes, Code, Code, Code, void**>("aoti_torch_empty_strided");
  static auto* const to_python = function<void*, void*, void**>("torch_tensor_to_pyobject");
  if (to_python == nullptr) return {};
  static const Code cpu = function<>("aoti_torch_device_type_cpu")();
  // In the order of dyt_dtype.
  static const std::array dtypes{
      function<>("aoti_torch_dtype_float32")(), function<>("aoti_torch_dtype_bfloat16")(),
      function<>("aoti_torch_dtype_float16")(), function<>("aoti_torch_dtype_float64")()};

  void* handle = nullptr;
  if (empty(std::ssize(like.sizes), like.sizes.data(), like.strides.data(), dtypes.at(like.dtype),
            cpu, -1, &handle) != 0) {
    return {};
  }
  void* object = nullptr;
  to_python(handle, nullptr, &object);
  release(handle);
  return nb::steal(static_cast<PyObject*>(object));
}

std::optional<bool> is_neg(nb::handle tensor) {
  static auto* const ask = function<void*, bool*>("torch_is_neg");
  // All tensors have one layout, which the first one shows. A new handle would take a reference,
  // and four of those are a quarter of a small call's time.
  static const bool holds_handle = *static_cast<std::uintptr_t*>(own_handle(tensor)) ==
                                   nb::cast<std::uintptr_t>(tensor.attr("_cdata"));
  bool answer = false;
  if (ask == nullptr || !holds_handle || ask(own_handle(tensor), &answer) != 0) return std::nullopt;
  return answer;
}

}  // namespace dyt::python::shim
