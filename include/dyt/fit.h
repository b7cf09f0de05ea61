/* The curve of a norm: streaming statistics of its input against its output, and fits to them.
 *
 * A curve takes 5 KiB a channel, however much it is shown. Its results do not depend on the
 * executor. Calls that take a const curve may run on many threads at once; dyt_curve_add needs the
 * curve to itself. Throughout, y is the norm's output before its weight and bias, and an error is
 * a mean square as a share of the variance of y.
 *
 * DYT_ERROR_ARGUMENT reports a missing pointer, an unknown norm or squash, a number outside its
 * range, and the reading of a curve that has seen no token. These calls allocate, so they can give
 * DYT_ERROR_MEMORY. DYT_ERROR_INTERNAL reports a failed executor. */
#ifndef DYT_FIT_H
#define DYT_FIT_H

#include "dyt/base.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t dyt_norm;
enum { DYT_LAYERNORM = 0, DYT_RMSNORM = 1 };

typedef struct dyt_curve dyt_curve;

/* channels is from 1 to 2^20; eps is the norm's own, from 0 to 1e30. sigma_limit is 0, or at least
 * 1: the curve then ignores tokens whose sigma is more than that many times the median of their
 * batch. A few such tokens, with massive activations, would otherwise decide the fit for all the
 * others. After an error *curve is unchanged. */
DYT_API dyt_status dyt_curve_create(dyt_norm norm, int64_t channels, double eps, double sigma_limit,
                                    dyt_curve** curve);
/* Takes what dyt_curve_create gave, or NULL. No call may still be using it. */
DYT_API void dyt_curve_destroy(dyt_curve* curve);

/* Shows the curve the shape.rows * shape.inner tokens of x.
 *
 * y is the norm of `original`, or of x if that is NULL. To fit a layer inside a model that has
 * already been changed, pass what the unchanged model's norm received for the same tokens.
 * `keep` is NULL or has one byte a token, 0 for padding.
 *
 * DYT_ERROR_ARGUMENT also reports other channels than the curve's, a shape or a tensor that layer.h
 * refuses, and a kept token with a NaN, an infinity or a value past 1e30. The curve then stays as
 * it was. After DYT_ERROR_INTERNAL it may hold part of the batch: destroy it. */
DYT_API dyt_status dyt_curve_add(dyt_curve* curve, dyt_shape shape, dyt_tensor x,
                                 const dyt_tensor* original, const uint8_t* keep,
                                 const dyt_executor* executor);

typedef struct dyt_curve_summary {
  int64_t tokens;
  double std; /* of x, over all elements */
  /* The best straight line through all elements. */
  double line_slope;
  double line_offset;
  double line_error;
  /* What the norm divides a token of x by. The percentiles are good to 3%. */
  double sigma_min;
  double sigma_p05;
  double sigma_median;
  double sigma_p95;
  double sigma_max;
} dyt_curve_summary;

DYT_API dyt_status dyt_curve_summarize(const dyt_curve* curve, dyt_curve_summary* summary);

/* The root mean square and the largest magnitude of x, one value a channel. NULL skips one. */
DYT_API dyt_status dyt_curve_channels(const dyt_curve* curve, double* rms, double* peak);

/* y = gain * squash(alpha * x) + offset, with one gain and one offset for all channels. */
typedef struct dyt_curve_shape {
  double alpha;
  double gain;
  double offset;
  double error;
  double saturated; /* the share of elements with |alpha * x| > 2 */
  double bend;      /* the share of the fitted curve's variance that no straight line explains */
} dyt_curve_shape;

/* The least-squares curve, with alpha between 2^-10 and 4 over the median sigma. */
DYT_API dyt_status dyt_curve_fit_shape(const dyt_curve* curve, dyt_squash squash,
                                       dyt_curve_shape* shape);

typedef struct dyt_layer_fit {
  double alpha;
  double error;
} dyt_layer_fit;

/* y = weight * squash(alpha * x) + bias, with one weight and one bias a channel. To stand in for
 * a norm with the affine map (g, b), use g * weight and g * bias + b.
 *
 * Each channel gets the mean and the variance of y, and alpha leaves the least error. (Least
 * squares would shrink each channel, and a stack of such layers would fade.) With a NULL bias,
 * none is fitted, and each channel gets the mean square of y.
 *
 * No weight is negative: where x has lost all trace of y, a fitted sign would be noise.
 *
 * alpha is between 1 / sqrt(channels) and 4 over the median sigma. A norm's output never exceeds
 * sqrt(channels), and the lower bound gives the layer that ceiling too. */
DYT_API dyt_status dyt_curve_fit_layer(const dyt_curve* curve, dyt_squash squash,
                                       dyt_layer_fit* fit, double* weight, double* bias,
                                       const dyt_executor* executor);

#ifdef __cplusplus
}
#endif

#endif
