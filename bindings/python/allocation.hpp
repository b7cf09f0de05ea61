// New tensors for the kernels to write.
#pragma once

#include "tensor.hpp"

namespace dyt::python {

// As torch.empty_like. `tensor` has no gaps, and `view` is its memory.
nb::object empty_like(nb::handle tensor, const View& view);

}  // namespace dyt::python
