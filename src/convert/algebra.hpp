// Large products and factorisations. A front end has a tuned BLAS and LAPACK, and perhaps a GPU,
// so it supplies them, and the converter needs no library of its own.
#pragma once

#include "common/parallel.hpp"
#include "convert/matrix.hpp"

namespace dyt::converter {

// An operand of a product.
struct Factor {
  Matrix matrix;
  bool is_transposed = false;

  Factor(Matrix values, bool transposes = false)
      : matrix(std::move(values)), is_transposed(transposes) {}
  [[nodiscard]] Index rows() const { return is_transposed ? matrix.columns() : matrix.rows(); }
  [[nodiscard]] Index columns() const { return is_transposed ? matrix.rows() : matrix.columns(); }
};

inline Factor transpose(Matrix matrix) { return {std::move(matrix), true}; }

// Any matrix may be a view, whose stride is more than its columns. Calls come from one thread.
class Algebra {
 public:
  virtual ~Algebra() = default;

  // result = a * b, or with `adds` result += a * b. As BLAS's gemm.
  virtual void multiply(const Factor& a, const Factor& b, const Matrix& result, bool adds) = 0;
  // sums += transpose(x) * x, in the lower triangle at least. As syrk.
  virtual void add_gram(const Matrix& x, const Matrix& sums) = 0;
  // b = inverse(a) * b, from the lower triangle of a. False unless that is positive definite. As
  // LAPACK's posv.
  virtual bool solve(const Matrix& a, const Matrix& b) = 0;
  // From the lower triangle of a, in float64: its eigenvalues from the least, and in its place the
  // eigenvectors as rows. As syevd.
  virtual Vector eigen(const Matrix& a) = 0;
  // Makes each row a unit vector at right angles to those before it. As geqrf and orgqr.
  virtual void orthonormalise(const Matrix& rows) = 0;
  // The threads for the converter's own loops, or null for the calling one.
  [[nodiscard]] virtual const dyt_executor* executor() const { return nullptr; }

  Matrix product(const Factor& a, const Factor& b) {
    Matrix result(a.rows(), b.columns());
    multiply(a, b, result, false);
    return result;
  }

  // Adds the map of each row of x to that row of `to`.
  void add_map(const Affine& map, const Matrix& x, const Matrix& to) {
    multiply(x, transpose(map.weight), to, true);
    for_rows(to.rows(), [&](Index i) { add_scaled(to[i], map.bias, 1); });
  }

  Matrix map(const Affine& map, const Matrix& x) {
    Matrix result = product(x, transpose(map.weight));
    for_rows(result.rows(), [&](Index i) { add_scaled(result[i], map.bias, 1); });
    return result;
  }

  // x -> outer(inner(x))
  Affine compose(const Affine& outer, const Affine& inner) {
    Affine both{product(outer.weight, inner.weight), matrix_times(outer.weight, inner.bias)};
    add_scaled(both.bias, outer.bias, 1);
    return both;
  }

  // The body must not throw, nor call the front end.
  template <class Body>
  void for_rows(Index count, Body body) const {
    constexpr Index fewest = 256;  // that are worth waking threads for
    detail::parallel_for(count < fewest ? nullptr : executor(), count, body);
  }
};

}  // namespace dyt::converter
