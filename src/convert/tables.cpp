#include "convert/tables.hpp"

#include <algorithm>
#include <cmath>

#include "convert/norms.hpp"

namespace dyt::converter {
namespace {

// A row's own tokens in the data outweigh what holds for any token once it has this many.
constexpr float kPriorTokens = 2;
constexpr int kRounds = 2;
// Each row is tried beside the other tables' rows of as many tokens as keep the pairs below this.
constexpr Index kMostPairs = 500'000;
constexpr Index kFewestContexts = 8;
constexpr Index kMostContexts = 256;

std::vector<Index> indices_of(Passes& passes, const graph::Table& table, Index tokens) {
  const Matrix column(tokens, 1);
  passes.operand(table.weight, false, column);
  std::vector<Index> indices(tokens);
  for (Index i = 0; i < tokens; ++i) {
    indices[i] = std::clamp(static_cast<Index>(column[i][0]), Index{0}, table.rows - 1);
  }
  return indices;
}

Matrix scaled_rows(Work& work, const graph::Table& table, Index width) {
  Matrix rows = work.read(table.weight, table.rows, width);
  rows.scale(static_cast<float>(table.factor));
  return rows;
}

// Moves each row by the mean of what its own tokens miss, and takes that out of `missing`. This
// suits rows that keep one company, as [CLS] and the first position do.
void fit_seen_rows(const Matrix& rows, const std::vector<Index>& indices, const Matrix& missing) {
  Vector counts(rows.rows(), kPriorTokens);
  for (const Index row : indices) ++counts[row];
  const Matrix change = Matrix::zeros(rows.rows(), rows.columns());
  for (Index i = 0; i < missing.rows(); ++i) {
    add_scaled(change[indices[i]], missing[i], 1 / counts[indices[i]]);
  }
  rows.add(change);
  for (Index i = 0; i < missing.rows(); ++i) add_scaled(missing[i], change[indices[i]], -1);
}

}  // namespace

std::vector<Vector> squares_of_rows(Work& work, Passes& passes, const graph::Stream& stream,
                                    const Norm& norm, const Matrix& x, Vector& sigmas) {
  if (stream.tables.empty()) return {};
  const Index tokens = x.rows();
  const float share = 1 / static_cast<float>(tokens);
  const Matrix missing(tokens, 1);
  for (Index i = 0; i < tokens; ++i) missing[i][0] = sigmas[i] * sigmas[i];

  // Each row is measured beside the mean of the other tables' rows, which leaves out only how two
  // rows lie to each other.
  std::vector<Matrix> squares;
  std::vector<std::vector<Index>> indices;
  for (const graph::Table& table : stream.tables) {
    const std::vector<Index>& seen = indices.emplace_back(indices_of(passes, table, tokens));
    const Matrix rows = scaled_rows(work, table, stream.width);
    Vector others(stream.width);
    for (Index i = 0; i < tokens && stream.tables.size() > 1; ++i) {
      add_scaled(others, x[i], share);
      add_scaled(others, rows[seen[i]], -share);
    }
    work.algebra.for_rows(table.rows, [&](Index row) { add_scaled(rows[row], others, 1); });
    Vector values = sigmas_of(work.algebra, norm, rows);
    for (float& value : values) value *= value;
    for (Index i = 0; i < tokens; ++i) missing[i][0] -= values[seen[i]];
    squares.push_back(Matrix::of_row(values).transposed());
  }
  const float constant = median(missing.column(0));
  for (Index i = 0; i < tokens; ++i) missing[i][0] -= constant;
  for (Index row = 0; row < squares.back().rows(); ++row) squares.back()[row][0] += constant;

  for (int round = 0; round < kRounds; ++round) {
    for (std::size_t t = squares.size(); t-- > 0;) fit_seen_rows(squares[t], indices[t], missing);
  }
  for (Index i = 0; i < tokens; ++i) {
    sigmas[i] = std::sqrt(std::max(sigmas[i] * sigmas[i] - missing[i][0], 1e-30F));
  }
  std::vector<Vector> columns;
  columns.reserve(squares.size());
  for (const Matrix& each : squares) columns.push_back(each.column(0));
  return columns;
}

void normalise_tables(Work& work, Passes& passes, const graph::Stream& stream, const Norm& norm,
                      const Matrix& x) {
  if (stream.tables.empty() || std::ranges::any_of(stream.tables, &graph::Table::is_shared)) return;
  Algebra& algebra = work.algebra;
  const Index tokens = x.rows();
  const float usual = median(sigmas_of(algebra, norm, x));
  std::vector<std::vector<Index>> indices;
  std::vector<Matrix> old, fitted;
  for (const graph::Table& table : stream.tables) {
    indices.push_back(indices_of(passes, table, tokens));
    fitted.push_back(old.emplace_back(scaled_rows(work, table, stream.width)).copy());
  }

  // Every row, seen or not, beside the other tables' rows of some tokens.
  std::uniform_int_distribution<Index> any_token(0, tokens - 1);
  for (int round = 0; round < kRounds; ++round) {
    for (std::size_t t = 0; t < old.size(); ++t) {
      const Index count = std::clamp(kMostPairs / old[t].rows(), kFewestContexts, kMostContexts);
      const float share = 1 / static_cast<float>(count);
      const Matrix mean = Matrix::zeros(old[t].rows(), stream.width);
      const Matrix sums(old[t].rows(), stream.width);
      for (Index k = 0; k < count; ++k) {
        Vector before(stream.width), after(stream.width);
        const Index token = any_token(work.random);
        for (std::size_t other = 0; other < old.size(); ++other) {
          if (other == t) continue;
          add_scaled(before, old[other][indices[other][token]], 1);
          add_scaled(after, fitted[other][indices[other][token]], 1);
        }
        sums.assign(old[t]);
        algebra.for_rows(sums.rows(), [&](Index row) { add_scaled(sums[row], before, 1); });
        normalise(algebra, norm, sums);
        algebra.for_rows(sums.rows(), [&](Index row) {
          add_scaled(mean[row], sums[row], usual * share);
          add_scaled(mean[row], after, -share);
        });
      }
      fitted[t] = mean;
    }
  }

  normalise(algebra, norm, x);
  x.scale(usual);
  const Matrix missing = x.copy();
  for (std::size_t t = 0; t < old.size(); ++t) missing.add(fitted[t].rows_at(indices[t]), -1);
  for (std::size_t t = old.size(); t-- > 0;) fit_seen_rows(fitted[t], indices[t], missing);
  x.add(missing, -1);
  for (std::size_t t = 0; t < old.size(); ++t) {
    fitted[t].scale(static_cast<float>(1 / stream.tables[t].factor));
    work.model.write(stream.tables[t].weight, fitted[t]);
  }
}

}  // namespace dyt::converter
