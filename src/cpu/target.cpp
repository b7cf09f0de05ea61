// Every kernel for one instruction set. The build compiles this once for each, naming it in
// DYT_TARGET, and gathers the headers of src/math/squash in all_squashes.hpp.
#include "all_squashes.hpp"
#include "cpu/kernels.hpp"
#include "cpu/lookup.hpp"
#include "cpu/loops.hpp"

namespace dyt::DYT_TARGET {
namespace {

template <class S, class E, cpu::Axis A, cpu::Inner I>
constexpr cpu::Operations operations() {
  // In an image a row has one channel, so the loops with a shift serve per-channel values too.
  constexpr bool kShares = I == cpu::kScaled ? S::kUsuallyShifted : A == cpu::kAlongRows;
  using L = Loops<S, E, A, kShares ? cpu::kShifted : I>;
  return {L::template forward<false>, L::template forward<true>, L::backward};
}

template <class E>
constexpr cpu::Conversions conversions() {
  using Real = Native<typename E::Real>;
  return {convert<E, Real>, convert<Real, E>, drain<typename E::Real>};
}

}  // namespace

#define DYT_INNERS(S, E, A)                                                    \
  {                                                                            \
    operations<S, E, A, cpu::kScaled>(), operations<S, E, A, cpu::kShifted>(), \
        operations<S, E, A, cpu::kPerChannel>()                                \
  }
#define DYT_AXES(S, E) \
  { DYT_INNERS(S, E, cpu::kAlongColumns), DYT_INNERS(S, E, cpu::kAlongRows) }
#define DYT_DTYPES(constant, S, name)                                       \
  {DYT_AXES(S, Native<float>), DYT_AXES(S, Bfloat16), DYT_AXES(S, Float16), \
   DYT_AXES(S, Native<double>)},

// constinit: an initialiser that ran at load time would run these instructions on any processor.
extern constinit const cpu::Kernels kernels = {
    DYT_SIMD "-" DYT_TARGET_NAME,
    {DYT_SQUASHES(DYT_DTYPES)},
    {conversions<Native<float>>(), conversions<Bfloat16>(), conversions<Float16>(),
     conversions<Native<double>>()},
    add,
    look_up};

}  // namespace dyt::DYT_TARGET
