// A norm's and a DyT's arithmetic, on rows.
#pragma once

#include "convert/algebra.hpp"
#include "convert/model.hpp"
#include "dyt/base.hpp"

namespace dyt::converter {

// What the norm divides each row by.
Vector sigmas_of(Algebra& algebra, const Norm& norm, const Matrix& x);

// In place: the norm before its weight and bias, and then with them.
void normalise(Algebra& algebra, const Norm& norm, const Matrix& x);
void apply_affine(Algebra& algebra, const Norm& norm, const Matrix& x);

// A copy in which each row is normalised, and then has the median row's sigma.
Matrix with_one_sigma(Algebra& algebra, const Norm& norm, const Matrix& x);

Matrix output_of(Algebra& algebra, const Norm& norm, const Matrix& x);
Matrix output_of(Algebra& algebra, const Dyt& layer, Squash squash, const Matrix& x);

// The norm's weight and bias, put after a layer or a map that gives the normalised input.
Dyt with_affine(Dyt layer, const Norm& norm);
Affine with_affine(Affine map, const Norm& norm);

}  // namespace dyt::converter
