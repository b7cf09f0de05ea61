#include "allocation.hpp"

#include <array>

namespace dyt::python {
namespace {

// PyTorch's stable C interface, which makes a tensor in half the time that Python's does. It can
// hand one to Python from 2.14 on.
class Shim {
 public:
  // Invalid if this torch cannot, or has no memory left.
  [[nodiscard]] nb::object empty_on_cpu(const View& like) const {
    void* tensor = nullptr;
    if (to_python_ == nullptr ||
        empty_(std::ssize(like.sizes), like.sizes.data(), like.strides.data(),
               dtypes_.at(like.dtype), cpu_, -1, &tensor) != 0) {
      return {};
    }
    void* object = nullptr;
    to_python_(tensor, nullptr, &object);
    release_(tensor);
    return nb::steal(static_cast<PyObject*>(object));
  }

 private:
  using Code = std::int32_t;
  using Empty = Code(std::int64_t rank, const std::int64_t* sizes, const std::int64_t* strides,
                     Code dtype, Code device_type, Code device_index, void** tensor);
  using ToPython = Code(void* tensor, void* type, void** object);
  using Release = Code(void* tensor);

  template <class Function>
  static Function* find(const char* name) {
    return reinterpret_cast<Function*>(torch_symbol(name));
  }
  static Code code(const char* name) { return find<Code()>(name)(); }

  Empty* empty_ = find<Empty>("aoti_torch_empty_strided");
  ToPython* to_python_ = find<ToPython>("torch_tensor_to_pyobject");
  Release* release_ = find<Release>("aoti_torch_delete_tensor_object");
  Code cpu_ = code("aoti_torch_device_type_cpu");
  // In the order of dyt_dtype.
  std::array<Code, 4> dtypes_{code("aoti_torch_dtype_float32"), code("aoti_torch_dtype_bfloat16"),
                              code("aoti_torch_dtype_float16"), code("aoti_torch_dtype_float64")};
};

}  // namespace

nb::object empty_like(nb::handle tensor, const View& view) {
  static const Shim shim;
  static const nb::handle in_python = torch_attribute("empty_like");
  if (!view.gpu && view.numel() > 0) {
    if (nb::object made = shim.empty_on_cpu(view); made.is_valid()) return made;
  }
  return in_python(tensor);
}

}  // namespace dyt::python
