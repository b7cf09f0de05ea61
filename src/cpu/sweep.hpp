// The order in which a row's instructions reach the processor.
#pragma once

#include <cstdint>

#include "cpu/elements.hpp"

#define DYT_INLINE_LAMBDA __attribute__((always_inline))

namespace dyt::DYT_TARGET {

// Runs finish(access, column, start(access, column, read(access, column))) over a row: whole steps,
// then what is left. `read` must change nothing, since it may run twice.
//
// An instruction that waits for a load or a long chain holds a place in the processor's scheduler,
// which soon fills. So `read` runs a step ahead of `start`, and `finish` kLag steps behind it. A
// lag above 1 passes through the stack, whose stores cost time where memory is the limit.
template <class E, int kLag, class Read, class Start, class Finish>
DYT_INLINE void sweep(std::int64_t columns, bool stream, const Read& read, const Start& start,
                      const Finish& finish) {
  constexpr std::int64_t kDistance = std::int64_t{kLag} * kStep<E>;
  const Whole whole{stream};
  const std::int64_t end = columns & -kStep<E>;
  if (end > 0) {
    const Native<typename E::Real> real;
    alignas(64) typename E::Real ring[kDistance];
    const auto slot = [&](std::uint64_t column)
                          DYT_INLINE_LAMBDA { return ring + (kLag == 1 ? 0 : column % kDistance); };
    auto ahead = read(whole, 0);
    const auto advance = [&](Whole access, std::int64_t column) DYT_INLINE_LAMBDA {
      const auto started = start(access, column, ahead);
      ahead = read(access, column + kStep<E> < end ? column + kStep<E> : column);
      Whole().store(real, started, slot(column));
    };
    const std::int64_t lead = end < kDistance ? end : kDistance;
    for (std::int64_t column = 0; column < lead; column += kStep<E>) advance(whole, column);
    const auto middle = [&](Whole access) DYT_INLINE_LAMBDA {
      for (std::int64_t column = kDistance; column < end; column += kStep<E>) {
        const auto oldest = Whole().load(real, slot(column));
        advance(access, column);
        finish(access, column - kDistance, oldest);
      }
    };
    // A second copy of the loop spares it a branch, which pays only for float32 on AVX2.
    if constexpr (sizeof(typename E::Stored) == 4 && kLanes<float> == 8) {
      stream ? middle(Whole{true}) : middle(Whole{false});
    } else {
      middle(whole);
    }
    for (std::int64_t column = end - lead; column < end; column += kStep<E>) {
      finish(whole, column, Whole().load(real, slot(column)));
    }
  }
  if (end < columns) {
    const Partial rest{columns - end};
    finish(rest, end, start(rest, end, read(rest, end)));
  }
}

}  // namespace dyt::DYT_TARGET
