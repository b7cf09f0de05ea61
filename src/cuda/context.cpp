#include "cuda/context.hpp"

#include <dlfcn.h>

#include "common/error.hpp"

namespace dyt::cuda {
namespace {

// Linking to the driver would keep the library from loading on a machine that has none.
struct Driver {
  void* library = dlopen("libcuda.so.1", RTLD_LAZY);
  int (*get)(void**) = reinterpret_cast<int (*)(void**)>(find("cuCtxGetCurrent"));
  int (*set)(void*) = reinterpret_cast<int (*)(void*)>(find("cuCtxSetCurrent"));

  [[nodiscard]] void* find(const char* name) const {
    void* function = library != nullptr ? dlsym(library, name) : nullptr;
    if (function == nullptr) throw detail::DeviceError("CUDA could not load libcuda.so.1");
    return function;
  }
};

const Driver& driver() {
  static const Driver loaded;
  return loaded;
}

}  // namespace

void* current_context() {
  void* context = nullptr;
  driver().get(&context);
  return context;
}

void set_current_context(void* context) { driver().set(context); }

}  // namespace dyt::cuda
