#include "convert/tables.hpp"

#include <algorithm>
#include <cmath>

#include "convert/norms.hpp"

namespace dyt::converter {
namespace {

// Only a row with this share of all tokens is fitted to them. Values for rarer rows would tell
// anyone with the model which words its data had.
constexpr float kCommonShare = 0.01F;
constexpr float kFewestTokens = 16;
constexpr int kRounds = 2;

std::vector<Index> indices_of(Passes& passes, const graph::Table& table, Index tokens) {
  const Matrix column(tokens, 1);
  passes.operand(table.weight, false, column);
  std::vector<Index> indices(tokens);
  for (Index i = 0; i < tokens; ++i) {
    indices[i] = std::clamp(static_cast<Index>(column[i][0]), Index{0}, table.rows - 1);
  }
  return indices;
}

// Moves each common row's value by the mean of what its own tokens miss, and takes that out of
// `missing`. This suits rows that keep one company, as [CLS] and the first position do.
void fit_common_rows(Vector& values, const std::vector<Index>& indices, Vector& missing) {
  const float common = std::max(kCommonShare * static_cast<float>(indices.size()), kFewestTokens);
  Vector counts(values.size());
  for (const Index row : indices) ++counts[row];
  Vector change(values.size());
  for (std::size_t i = 0; i < missing.size(); ++i) {
    if (counts[indices[i]] >= common) change[indices[i]] += missing[i] / counts[indices[i]];
  }
  add_scaled(values, change, 1);
  for (std::size_t i = 0; i < missing.size(); ++i) missing[i] -= change[indices[i]];
}

}  // namespace

std::vector<Vector> squares_of_rows(Work& work, Passes& passes, const graph::Stream& stream,
                                    const Norm& norm, const Matrix& x, Vector& sigmas) {
  if (stream.tables.empty()) return {};
  const Index tokens = x.rows();
  const float share = 1 / static_cast<float>(tokens);
  Vector missing(tokens);
  for (Index i = 0; i < tokens; ++i) missing[i] = sigmas[i] * sigmas[i];

  // Each row is measured beside the mean of the other tables' rows, which leaves out only how two
  // rows lie to each other.
  std::vector<Vector> squares;
  std::vector<std::vector<Index>> indices;
  for (const graph::Table& table : stream.tables) {
    const std::vector<Index>& seen = indices.emplace_back(indices_of(passes, table, tokens));
    const Matrix rows = work.read(table.weight, table.rows, stream.width);
    rows.scale(static_cast<float>(table.factor));
    Vector others(stream.width);
    for (Index i = 0; i < tokens && stream.tables.size() > 1; ++i) {
      add_scaled(others, x[i], share);
      add_scaled(others, rows[seen[i]], -share);
    }
    work.algebra.for_rows(table.rows, [&](Index row) { add_scaled(rows[row], others, 1); });
    Vector& values = squares.emplace_back(sigmas_of(work.algebra, norm, rows));
    for (float& value : values) value *= value;
    for (Index i = 0; i < tokens; ++i) missing[i] -= values[seen[i]];
  }
  const float constant = median(missing);
  shift(missing, -constant);
  shift(squares.back(), constant);

  for (int round = 0; round < kRounds; ++round) {
    for (std::size_t t = squares.size(); t-- > 0;) fit_common_rows(squares[t], indices[t], missing);
  }
  for (Index i = 0; i < tokens; ++i) {
    sigmas[i] = std::sqrt(std::max(sigmas[i] * sigmas[i] - missing[i], 1e-30F));
  }
  return squares;
}

}  // namespace dyt::converter
