// Lets the start of a stream look each token's sigma up, beside its rows in the model's tables.
#pragma once

#include <vector>

#include "convert/work.hpp"

namespace dyt::converter {

// For each table, one number a row, such that a token's add up to about its sigma^2. `x` is the sum
// of the rows that were looked up. `sigmas` are its own, and become what those numbers give.
std::vector<Vector> squares_of_rows(Work& work, Passes& passes, const graph::Stream& stream,
                                    const Norm& norm, const Matrix& x, Vector& sigmas);

}  // namespace dyt::converter
