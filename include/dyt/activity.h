/* Statistics of a DyT's input, for watching a training run. */
#ifndef DYT_ACTIVITY_H
#define DYT_ACTIVITY_H

#include "dyt/base.h"

#ifdef __cplusplus
extern "C" {
#endif

/* An input is saturated where |alpha * x + shift| exceeds this. tanh's slope is 0.07 there. */
#define DYT_SATURATION 2.0

/* Running totals. Start from all zeros. */
typedef struct dyt_activity {
  int64_t count;      /* of finite inputs, which alone enter the other totals */
  int64_t non_finite; /* NaNs and infinities */
  int64_t saturated;
  double mean;
  double squared_deviations; /* from the mean, summed */
} dyt_activity;

/* Adds the elements of x to *activity, on the calling thread. Calls on different totals may run
 * at once. DYT_ERROR_ARGUMENT reports a NULL activity, or a shape or an x that layer.h refuses. A
 * NaN alpha, as after a run has diverged, is no error: nothing then counts as saturated. */
DYT_API dyt_status dyt_activity_add(dyt_activity* activity, dyt_shape shape, dyt_tensor x,
                                    double alpha, double shift);

/* Both give NaN for NULL, or if nothing has been counted. Many threads may read the same totals,
 * while none adds to them. */
DYT_API double dyt_activity_std(const dyt_activity* activity);
DYT_API double dyt_activity_saturated_share(const dyt_activity* activity);

#ifdef __cplusplus
}
#endif

#endif
