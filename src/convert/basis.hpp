// The basis in which a stream leaves room for the offset, and has no outlying channel.
#pragma once

#include "convert/survey.hpp"

namespace dyt::converter {

inline constexpr Index kNarrowestWidth = 4;  // of a stream that can change its basis

// The stream holds encode * x + offset * direction.
struct Basis {
  Matrix encode;
  Matrix decode;  // gives x back, whatever the offset
  Vector direction;
  Vector meter;  // whose product with the stream is the offset
};

// One basis serves a whole pre-norm stream. It drops the least used direction, which for LayerNorm
// is the mean, shrinks the large ones, and spreads each over all channels.
Basis rotated_basis(Work& work, const Survey& survey, bool is_centred);

// A post-norm stream's shortcut passes through each DyT, which can only scale each channel. So a
// stage's basis is x less its mean, times `scales`.
Basis scaled_basis(ConstRow scales, Vector direction);

// Those scales, for a stage whose channels have these peaks.
Vector scales_for_peaks(ConstRow peaks);

}  // namespace dyt::converter
