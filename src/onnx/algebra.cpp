// LAPACK's matrices are column-major, so it sees each one transposed: the lower triangle is its
// upper one, and rows are its columns.
#include "onnx/algebra.hpp"

#include <cblas.h>

#include <algorithm>
#include <complex>

#define lapack_complex_float std::complex<float>
#define lapack_complex_double std::complex<double>
#include <lapacke.h>

#include "convert/convert.hpp"
#include "onnx/tensor.hpp"

namespace dyt::onnx {
namespace {

int narrow(Index size) { return static_cast<int>(size); }
int stride_of(const Matrix& matrix) { return narrow(std::max<Index>(matrix.stride(), 1)); }

// Calls `factorise` on a copy in float64, and stores the result.
template <class Factorise>
void in_float64(const Matrix& matrix, Factorise factorise) {
  std::vector<double> wide;
  for (Index i = 0; i < matrix.rows(); ++i)
    wide.insert(wide.end(), matrix[i].begin(), matrix[i].end());
  if (factorise(wide.data()) != 0) throw converter::Unsuitable("its activations are not finite");
  for (Index i = 0; i < matrix.rows(); ++i) {
    std::copy_n(wide.begin() + i * matrix.columns(), matrix.columns(), matrix[i].begin());
  }
}

}  // namespace

int thread_count() { return openblas_get_num_threads(); }

void Blas::multiply(const converter::Factor& a, const converter::Factor& b, const Matrix& result,
                    bool adds) {
  cblas_sgemm(CblasRowMajor, a.is_transposed ? CblasTrans : CblasNoTrans,
              b.is_transposed ? CblasTrans : CblasNoTrans, narrow(a.rows()), narrow(b.columns()),
              narrow(a.columns()), 1, a.matrix.data(), stride_of(a.matrix), b.matrix.data(),
              stride_of(b.matrix), adds ? 1 : 0, result.data(), stride_of(result));
}

void Blas::add_gram(const Matrix& x, const Matrix& sums) {
  cblas_ssyrk(CblasRowMajor, CblasLower, CblasTrans, narrow(x.columns()), narrow(x.rows()), 1,
              x.data(), stride_of(x), 1, sums.data(), stride_of(sums));
}

bool Blas::solve(const Matrix& a, const Matrix& b) {
  const int size = narrow(a.rows());
  if (LAPACKE_spotrf_work(LAPACK_COL_MAJOR, 'U', size, a.data(), stride_of(a)) != 0) return false;
  for (const CBLAS_TRANSPOSE way : {CblasNoTrans, CblasTrans}) {
    cblas_strsm(CblasRowMajor, CblasLeft, CblasLower, way, CblasNonUnit, size, narrow(b.columns()),
                1, a.data(), stride_of(a), b.data(), stride_of(b));
  }
  return true;
}

Vector Blas::eigen(const Matrix& a) {
  const int size = narrow(a.rows());
  std::vector<double> values(size);
  in_float64(a, [&](double* wide) {
    return LAPACKE_dsyevd(LAPACK_COL_MAJOR, 'V', 'U', size, wide, size, values.data());
  });
  return {values.begin(), values.end()};
}

void Blas::orthonormalise(const Matrix& rows) {
  const int count = narrow(rows.rows()), length = narrow(rows.columns());
  std::vector<double> reflectors(count);
  in_float64(rows, [&](double* wide) {
    double* scales = reflectors.data();
    const int status = LAPACKE_dgeqrf(LAPACK_COL_MAJOR, length, count, wide, length, scales);
    if (status != 0) return status;
    return LAPACKE_dorgqr(LAPACK_COL_MAJOR, length, count, count, wide, length, scales);
  });
}

}  // namespace dyt::onnx
