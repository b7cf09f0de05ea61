// The converter's Algebra by textbook loops in float64, for small matrices.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "convert/algebra.hpp"

namespace dyt::converter::test {

class PlainAlgebra final : public Algebra {
 public:
  void multiply(const Factor& a, const Factor& b, const Matrix& result, bool adds) override {
    const Matrix left = a.is_transposed ? a.matrix.transposed() : a.matrix;
    const Matrix right = b.is_transposed ? b.matrix : b.matrix.transposed();
    for (Index i = 0; i < result.rows(); ++i) {
      for (Index j = 0; j < result.columns(); ++j) {
        result[i][j] = (adds ? result[i][j] : 0) + dot(left[i], right[j]);
      }
    }
  }

  void add_gram(const Matrix& x, const Matrix& sums) override {
    multiply(transpose(x), x, sums, true);
  }

  // Gauss-Jordan elimination, whose pivots are positive for a positive definite matrix.
  bool solve(const Matrix& a, const Matrix& b) override {
    Table rows = symmetric(a);
    const std::size_t size = rows.size();
    for (Index i = 0; i < b.rows(); ++i) rows[i].insert(rows[i].end(), b[i].begin(), b[i].end());
    for (std::size_t k = 0; k < size; ++k) {
      if (!(rows[k][k] > 0)) return false;
      for (std::size_t i = 0; i < size; ++i) {
        const double factor = i == k ? 0 : rows[i][k] / rows[k][k];
        for (std::size_t j = k; j < rows[i].size(); ++j) rows[i][j] -= factor * rows[k][j];
      }
    }
    for (Index i = 0; i < b.rows(); ++i) {
      for (Index j = 0; j < b.columns(); ++j) {
        b[i][j] = static_cast<float>(rows[i][size + j] / rows[i][i]);
      }
    }
    return true;
  }

  // Jacobi's rotations.
  Vector eigen(const Matrix& a) override {
    Table m = symmetric(a);
    Table vectors = symmetric(Matrix::diagonal(Vector(m.size(), 1)));
    for (int sweep = 0; sweep < 12; ++sweep) {
      for (std::size_t p = 0; p < m.size(); ++p) {
        for (std::size_t q = 0; q < p; ++q) {
          const double angle = std::atan(2 * m[p][q] / (m[p][p] - m[q][q] + 1e-300)) / 2;
          for (std::size_t k = 0; k < m.size(); ++k) rotate(m[k][p], m[k][q], angle);
          for (std::size_t k = 0; k < m.size(); ++k) rotate(m[p][k], m[q][k], angle);
          for (std::size_t k = 0; k < m.size(); ++k) rotate(vectors[p][k], vectors[q][k], angle);
        }
      }
    }
    std::vector<std::size_t> order(m.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](std::size_t i) { return m[i][i]; });
    Vector values;
    for (const std::size_t i : order) {
      std::ranges::copy(vectors[i], a[std::ssize(values)].begin());
      values.push_back(static_cast<float>(m[i][i]));
    }
    return values;
  }

  // Gram-Schmidt, twice over.
  void orthonormalise(const Matrix& rows) override {
    for (Index i = 0; i < rows.rows(); ++i) {
      for (Index j = 0; j < 2 * i; ++j)
        add_scaled(rows[i], rows[j % i], -dot(rows[i], rows[j % i]));
      scale(rows[i], 1 / std::sqrt(dot(rows[i], rows[i])));
    }
  }

 private:
  using Table = std::vector<std::vector<double>>;

  static Table symmetric(const Matrix& lower) {
    Table whole(lower.rows(), std::vector<double>(lower.rows()));
    for (Index i = 0; i < lower.rows(); ++i) {
      for (Index j = 0; j <= i; ++j) whole[i][j] = whole[j][i] = lower[i][j];
    }
    return whole;
  }

  static void rotate(double& first, double& second, double angle) {
    const double old = first;
    first = std::cos(angle) * old + std::sin(angle) * second;
    second = std::cos(angle) * second - std::sin(angle) * old;
  }
};

}  // namespace dyt::converter::test
