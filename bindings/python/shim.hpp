// Shortcuts through PyTorch's stable C interface, which is quicker than its Python one and keeps
// the GIL. Older versions lack some of its functions, and then these give nothing.
#pragma once

#include <optional>

#include "tensor.hpp"

namespace dyt::python::shim {

// A tensor with these sizes, strides and dtype. Invalid also if no memory is left.
nb::object empty_on_cpu(const View& like);

std::optional<bool> is_neg(nb::handle tensor);

}  // namespace dyt::python::shim
