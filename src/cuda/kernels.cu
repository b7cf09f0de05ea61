// Every kernel. nvcc compiles this for the GPU, and the tests compile it for their emulator.
#define DYT_TARGET gpu
#define DYT_SCALAR

#include <type_traits>

#include "all_squashes.hpp"
#include "common/layer_arguments.hpp"
#include "cuda/backward.cuh"
#include "cuda/forward.cuh"
#include "cuda/totals.cuh"

namespace dyt::cuda {
namespace {

template <class S, class Pack, bool kGeneral>
Kernel<Work> by_operation(Operation operation) {
  constexpr bool kCoarse =
      std::is_same_v<typename Pack::Format, gpu::Bfloat16> && !std::is_void_v<typename S::Coarse>;
  using Forward = std::conditional_t<kCoarse, typename S::Coarse, S>;
  if (operation == kForward) return gpu::forward<Forward, Pack, false, kGeneral>;
  if (operation == kAddForward) return gpu::forward<Forward, Pack, true, kGeneral>;
  return gpu::backward<S, Pack, kGeneral>;
}

template <class S, class Pack>
Kernel<Work> by_form(Operation operation, const Work& work) {
  const bool general = detail::is_per_channel(work.form) || work.form.examples > 1;
  return general ? by_operation<S, Pack, true>(operation) : by_operation<S, Pack, false>(operation);
}

template <class S, class Format>
Kernel<Work> by_width(Operation operation, const Work& work) {
  return work.tiling.width == 1 ? by_form<S, gpu::Narrow<Format>>(operation, work)
                                : by_form<S, gpu::Wide<Format>>(operation, work);
}

template <class S>
Kernel<Work> by_dtype(Operation operation, const Work& work) {
  if (work.x.dtype == DYT_FLOAT32) return by_width<S, gpu::Float32>(operation, work);
  if (work.x.dtype == DYT_BFLOAT16) return by_width<S, gpu::Bfloat16>(operation, work);
  return by_width<S, gpu::Float16>(operation, work);
}

}  // namespace

Kernel<Work> kernel_for(Operation operation, const Work& work) {
#define DYT_BY_DTYPE(constant, S, name) by_dtype<gpu::S>,
  static constexpr Kernel<Work> (*kBySquash[])(Operation,
                                               const Work&) = {DYT_SQUASHES(DYT_BY_DTYPE)};
  return kBySquash[work.layer.squash](operation, work);
}

Kernel<Totals> totals_kernel() { return gpu::totals; }

}  // namespace dyt::cuda
