// The lookup tables whose rows add up to the start of a stream.
#pragma once

#include <vector>

#include "convert/work.hpp"

namespace dyt::converter {

// For each table, one number a row, such that a token's add up to about its sigma^2. `x` is the sum
// of the rows that were looked up. `sigmas` are its own, and become what those numbers give.
std::vector<Vector> squares_of_rows(Work& work, Passes& passes, const graph::Stream& stream,
                                    const Norm& norm, const Matrix& x, Vector& sigmas);

// Rewrites the tables so that their sum is as near to usual * norm(x) as a sum can be, and puts
// that sum into `x`. It does nothing if a table is tied, since the output layer would change too.
void normalise_tables(Work& work, Passes& passes, const graph::Stream& stream, const Norm& norm,
                      const Matrix& x);

}  // namespace dyt::converter
