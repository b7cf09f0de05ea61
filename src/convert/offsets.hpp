// Chooses the DyT for a stream with a carried scale, and each token's offset. See dyt/carrier.h.
#pragma once

#include "convert/convert.hpp"

namespace dyt::converter {

struct Precision {
  // A usual signal spans 1 / flatness of the tanh. The offset is about that many times the signal,
  // so each doubling halves the curve's bend, and costs the signal one bit.
  float flatness = 0;
  float slack = 0;  // the factor by which a fitted alpha may fall short of that
};

Precision precision_for(std::optional<dyt_dtype> dtype);

// The layer under which a token of the median sigma needs no offset. `span` is the signal that
// takes up one unit of the tanh. Weights would let a few attention sinks set both for all the rest.
Slope slope_for(float span, const Vector& sigmas);

// The same slope for a token with no offset, from another alpha.
Slope with_alpha(const Slope& slope, float alpha);

// The offset for one sigma, if the signal is small.
float offset_for(const Slope& slope, float sigma);

// The same for each token's real signal, by Newton's method.
Vector offsets_for(Algebra& algebra, const Slope& slope, const Matrix& signals,
                   const Vector& sigmas);

// The offset that divides a usual token's slope by a factor with this small logarithm.
float offset_to_divide(const Slope& slope, float logarithm);

}  // namespace dyt::converter
