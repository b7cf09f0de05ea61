#include "convert/norms.hpp"

#include <cmath>

#include "dyt/layer.hpp"

namespace dyt::converter {
namespace {

constexpr float kLeastSquare = 1e-30F;  // for a row of zeros under an eps of 0

float centre_of(const Norm& norm, ConstRow row) {
  return norm.is_centred ? sum(row) / static_cast<float>(row.size()) : 0;
}

float sigma_of(const Norm& norm, ConstRow row, float centre) {
  float squares = 0;
#pragma omp simd reduction(+ : squares)
  for (std::size_t j = 0; j < row.size(); ++j) squares += (row[j] - centre) * (row[j] - centre);
  return std::sqrt(squares / static_cast<float>(row.size()) + static_cast<float>(norm.eps) +
                   kLeastSquare);
}

void apply_affine(const Norm& norm, Row row) {
#pragma omp simd
  for (std::size_t j = 0; j < row.size(); ++j) row[j] = row[j] * norm.weight[j] + norm.bias[j];
}

}  // namespace

Vector sigmas_of(Algebra& algebra, const Norm& norm, const Matrix& x) {
  Vector sigmas(x.rows());
  algebra.for_rows(x.rows(),
                   [&](Index i) { sigmas[i] = sigma_of(norm, x[i], centre_of(norm, x[i])); });
  return sigmas;
}

void normalise(Algebra& algebra, const Norm& norm, const Matrix& x) {
  algebra.for_rows(x.rows(), [&](Index i) {
    shift(x[i], -centre_of(norm, x[i]));
    scale(x[i], 1 / sigma_of(norm, x[i], 0));
  });
}

void apply_affine(Algebra& algebra, const Norm& norm, const Matrix& x) {
  algebra.for_rows(x.rows(), [&](Index i) { apply_affine(norm, x[i]); });
}

Matrix with_one_sigma(Algebra& algebra, const Norm& norm, const Matrix& x) {
  Matrix y = x.copy();
  normalise(algebra, norm, y);
  y.scale(median(sigmas_of(algebra, norm, x)));
  return y;
}

Matrix output_of(Algebra& algebra, const Norm& norm, const Matrix& x) {
  Matrix y = x.copy();
  normalise(algebra, norm, y);
  apply_affine(algebra, norm, y);
  return y;
}

Matrix output_of(Algebra& algebra, const Dyt& layer, Squash squash, const Matrix& x) {
  Matrix y(x.rows(), x.columns());
  forward(Layer<float>{layer.alpha, layer.weight, layer.bias, squash, layer.shift},
          {x.rows(), x.columns()}, {x.data(), x.stride()}, {y.data(), y.stride()},
          algebra.executor());
  return y;
}

Dyt with_affine(Dyt layer, const Norm& norm) {
  for (std::size_t j = 0; j < layer.weight.size(); ++j) layer.weight[j] *= norm.weight[j];
  apply_affine(norm, layer.bias);
  return layer;
}

Affine with_affine(Affine map, const Norm& norm) {
  map.weight = map.weight.copy();
  map.weight.scale_rows(norm.weight);
  apply_affine(norm, map.bias);
  return map;
}

}  // namespace dyt::converter
