// Brings a network from any exporter into one form, which computes the same.
#pragma once

#include "onnx/network.hpp"

namespace dyt::onnx {

// Splits ONNX Runtime's fused operators into a norm or an activation, and the sums before it.
void split_fused_operators(Network& network);

// Runs one batch, and notes each value's type and shape. Small values that need no input become
// constants, and nodes that hand their input on unchanged are bypassed.
void trace(Network& network, const Values& batch);

}  // namespace dyt::onnx
