// Finds what makes a feed-forward block give some tokens a massive activation.
//
// One neuron, or a few, can multiply a token's sigma by 30. The offset then needs the logarithm of
// that neuron's value, and a linear fit of it would put every other token's offset wrong too.
#pragma once

#include <vector>

#include "convert/work.hpp"

namespace dyt::converter {

// The tokens whose sigma the block multiplies far more than most. None, if too few to fit on.
std::vector<Index> massive_tokens(const Vector& sigmas_before, const Vector& sigmas_after);

// What those neurons are given, as a map from the block's input: one row, and a second for `up` in
// a gated block. `inputs` and `outputs` are the block's input and the stream after it, at those
// tokens, where each row's value is positive. `second` is the original's last layer of the block.
Affine massive_neuron(Work& work, const graph::FeedForward& block, const graph::Linear& second,
                      const Matrix& inputs, const Matrix& outputs);

}  // namespace dyt::converter
