#include "shim.hpp"

#include <array>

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
  static auto* const from_python = function<void*, void**>("torch_tensor_from_pyobject");
  static auto* const ask = function<void*, bool*>("torch_is_neg");
  void* handle = nullptr;
  if (from_python == nullptr || ask == nullptr || from_python(tensor.ptr(), &handle) != 0) {
    return std::nullopt;
  }
  bool answer = false;
  const Code status = ask(handle, &answer);
  release(handle);
  return status == 0 ? std::optional(answer) : std::nullopt;
}

}  // namespace dyt::python::shim
