#include "convert/basis.hpp"

#include <algorithm>
#include <cmath>

namespace dyt::converter {
namespace {

// A principal direction is scaled by its eigenvalue to this power, so that no token leaves the
// straight part of the curve. More would make the readers magnify the curve's errors.
constexpr float kShrinkPower = -0.2F;
constexpr float kHighestPeak = 3;

Matrix symmetric(const Matrix& lower) {
  Matrix whole = lower.copy();
  for (Index i = 0; i < whole.rows(); ++i) {
    for (Index j = 0; j < i; ++j) whole[j][i] = whole[i][j];
  }
  return whole;
}

// As rows: all directions but the least used.
Matrix used_directions(Algebra& algebra, const Survey& survey, bool is_centred) {
  const Matrix directions = survey.normalised_moments.copy();
  const Index width = directions.rows();
  // A centred stream leaves the all-ones direction unused, which must go even if others are too.
  for (Index i = 0; i < width && is_centred; ++i) shift(directions[i], -1);
  algebra.eigen(directions);
  return directions.row_range(1, width - 1);
}

// As rows: a random basis of all that is at right angles to the offset. In its last row no entry
// stands out, so the curve's bend only changes the gain of a token that lies along it.
Matrix spread_directions(Work& work, Index width) {
  const Matrix rows = Matrix::gaussian(width, width, work.random);
  for (Index c = 0; c < width; ++c) {
    rows[0][c] = 1;
    rows[1][c] = c % 2 == 0 ? 1 : -1;
  }
  work.algebra.orthonormalise(rows);
  std::vector<Index> backwards(width - 1);
  for (Index i = 0; i < width - 1; ++i) backwards[i] = width - 1 - i;
  return rows.rows_at(backwards);
}

}  // namespace

Basis rotated_basis(Work& work, const Survey& survey, bool is_centred) {
  Algebra& algebra = work.algebra;
  const Index width = survey.moments.rows();
  const Matrix used = used_directions(algebra, survey, is_centred);
  const Matrix turn =
      algebra.product(algebra.product(used, symmetric(survey.moments)), transpose(used));
  Vector scales = algebra.eigen(turn);
  const Matrix principal = algebra.product(turn, used);

  // The offset is many times the signal, and must fit into float16 at every depth.
  const auto [least, most] = std::ranges::minmax(survey.sigmas);
  const float unit = std::exp2(-std::round(std::log2(least * most) / 2));
  // With fewer tokens than channels the median is 0.
  const float usual = std::max({median(scales), scales.back() * 1e-7F, 1e-12F});
  for (float& value : scales) {
    value = unit * std::pow(std::max(value / usual, 0.25F), kShrinkPower);
  }

  const Matrix spread = spread_directions(work, width);
  const Matrix shrunk = principal.copy();
  shrunk.scale_rows(scales);
  for (float& value : scales) value = 1 / value;
  principal.scale_rows(scales);
  return {algebra.product(transpose(spread), shrunk), algebra.product(transpose(principal), spread),
          Vector(width, 1), Vector(width, 1 / static_cast<float>(width))};
}

Basis scaled_basis(ConstRow scales, Vector direction) {
  const Index width = std::ssize(scales);
  Vector inverses(scales.begin(), scales.end());
  for (float& value : inverses) value = 1 / value;
  Basis basis{Matrix::diagonal(scales), Matrix::diagonal(inverses), std::move(direction), inverses};
  scale(basis.meter, 1 / dot(inverses, basis.direction));
  for (Index c = 0; c < width; ++c) {
    shift(basis.encode[c], -scales[c] / static_cast<float>(width));
    add_scaled(basis.decode[c], basis.meter, -inverses[c] * basis.direction[c]);
  }
  return basis;
}

Vector scales_for_peaks(ConstRow peaks) {
  Vector scales(peaks.size());
  for (std::size_t c = 0; c < peaks.size(); ++c) {
    scales[c] = to_bfloat16(std::min(1.0F, kHighestPeak / peaks[c]));
  }
  return scales;
}

}  // namespace dyt::converter
