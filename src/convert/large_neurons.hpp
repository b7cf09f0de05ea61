// Scales down the few neurons that get far larger than the rest of their block, since one scale
// has to serve them all in int8.
#pragma once

#include "convert/work.hpp"

namespace dyt::converter {

// `input` is what the block's first layer is given. Changes that layer, the values of the `neurons`
// and the `weights` that read them, and says whether it did. That is exact for ReLU and for a gated
// block. A GELU or a SiLU gets a wider knee, which a refit has to make up for.
bool shrink_large_neurons(Work& work, const graph::FeedForward& block, const Matrix& input,
                          const Matrix& neurons, const Matrix& weights);

}  // namespace dyt::converter
