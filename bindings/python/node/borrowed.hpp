// The functions that dyt._core lends to the autograd node, which is built later and links no dyt.
#pragma once

#include "dyt/cuda.h"
#include "dyt/layer.h"

namespace dyt::python {

inline constexpr const char* kBorrowedName = "dyt.borrowed";

struct Borrowed {
  decltype(&dyt_form_forward) forward;
  decltype(&dyt_form_backward) backward;
  decltype(&dyt_form_workspace_size) workspace_size;
  decltype(&dyt_cuda_form_forward) cuda_forward;
  decltype(&dyt_cuda_form_backward) cuda_backward;
  decltype(&dyt_cuda_form_workspace_size) cuda_workspace_size;
  decltype(&dyt_cuda_architectures) cuda_architectures;
  decltype(&dyt_squash_name) squash_name;
  decltype(&dyt_last_error) last_error;
};

}  // namespace dyt::python
