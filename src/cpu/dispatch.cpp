// Picks the kernels for the processor that we run on.
#include <atomic>
#include <cstring>

#include "common/error.hpp"
#include "cpu/kernels.hpp"
#include "dyt/layer.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

// clang-format off
namespace dyt::avx512 { extern const cpu::Kernels kernels; }
namespace dyt::avx2 { extern const cpu::Kernels kernels; }
namespace dyt::baseline { extern const cpu::Kernels kernels; }
// clang-format on

namespace dyt::cpu {
namespace {

struct Backends {
  const Kernels* fastest_first[3] = {};
  int count = 0;
  std::atomic<const Kernels*> active;

  Backends() {
#if defined(__x86_64__) && !defined(DYT_UP_TO_SSE2)
    // These are the flags in cmake/Kernels.cmake. Clang 14's builtin does not know F16C.
    __builtin_cpu_init();
    unsigned ecx = 0;
    unsigned unused = 0;
    __get_cpuid(1, &unused, &unused, &ecx, &unused);
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (ecx & bit_F16C) != 0 &&
        __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2")) {
#ifdef DYT_UP_TO_AVX512
      if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
          __builtin_cpu_supports("avx512cd") && __builtin_cpu_supports("avx512dq") &&
          __builtin_cpu_supports("avx512vl")) {
        fastest_first[count++] = &avx512::kernels;
      }
#endif
      fastest_first[count++] = &avx2::kernels;
    }
#endif
    fastest_first[count++] = &baseline::kernels;
    active = fastest_first[0];
  }
};

Backends& backends() {
  static Backends instance;
  return instance;
}

}  // namespace

const Kernels& active_kernels() { return *backends().active; }

}  // namespace dyt::cpu

using dyt::cpu::backends;

const char* dyt_backend() { return dyt::cpu::active_kernels().name; }

const char* dyt_backend_at(int32_t index) {
  return index >= 0 && index < backends().count ? backends().fastest_first[index]->name : nullptr;
}

dyt_status dyt_set_backend(const char* name) {
  return dyt::detail::guarded([&] {
    if (name == nullptr) dyt::detail::reject("name is NULL");
    for (int i = 0; i < backends().count; ++i) {
      if (std::strcmp(name, dyt_backend_at(i)) == 0) {
        backends().active = backends().fastest_first[i];
        return;
      }
    }
    dyt::detail::reject("this machine has no back end \"%.64s\"; its fastest is \"%s\"", name,
                        dyt_backend_at(0));
  });
}
