/* The whole C ABI. */
#ifndef DYT_DYT_H
#define DYT_DYT_H

#include "dyt/activity.h"
#include "dyt/base.h"
#include "dyt/carrier.h"
#include "dyt/cuda.h"
#include "dyt/fit.h"
#include "dyt/int8.h"
#include "dyt/layer.h"
#include "dyt/recipe.h"

#endif
