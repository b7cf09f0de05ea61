// The whole C++20 API: a typed, throwing skin over the C ABI. torch.hpp is apart, since it needs
// libtorch. Nothing in dyt::detail is part of the API.
#pragma once

#include "dyt/activity.hpp"
#include "dyt/base.hpp"
#include "dyt/carrier.hpp"
#include "dyt/cuda.hpp"
#include "dyt/fit.hpp"
#include "dyt/int8.hpp"
#include "dyt/layer.hpp"
#include "dyt/recipe.hpp"
