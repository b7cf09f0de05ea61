/* The rules by which a DyT stands in for a norm when the stream carries each token's scale.
 *
 * A token's channels hold signal[i] + offset. The layer gain * (tanh(alpha * x + shift) -
 * tanh(shift)) then has the slope gain * alpha / cosh(alpha * offset + shift)^2 for that token,
 * and the right offset makes this 1 / sigma, as in the norm.
 *
 * Every call is safe from any thread. DYT_ERROR_ARGUMENT reports a NULL pointer, a negative count,
 * or a number outside the range given here, and nothing is written then. */
#ifndef DYT_CARRIER_H
#define DYT_CARRIER_H

#include "dyt/base.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct dyt_carrier_settings {
  double
      flatness; /* a usual signal spans 1 / flatness of the tanh: more is exact, and needs bits */
  double
      slack; /* the factor by which a fitted alpha may fall short of that; it may exceed it by 2 */
  double shift;
  double ridge; /* of the regression for the offset, as a share of its median diagonal entry */
  double noise; /* added to the offset while fitting, as the spread of the slope's logarithm */
  /* The measuring form's spare channels hold offset + compensator * (a weighted sum of the
   * signal), and copy * offset. Both are 0 in the plain form. */
  double compensator;
  double copy;
} dyt_carrier_settings;

typedef int32_t dyt_carrier_form;
enum {
  DYT_CARRIER_PLAIN = 0,
  /* Gated blocks measure the error of the slope, and correct it. That needs float32 or float64. */
  DYT_CARRIER_MEASURING = 1,
  /* The plain form for patches or frames, among which some have a far smaller sigma than most.
   * Unlike the plain one, it uses all the bits of float32 if `dtype` has them. */
  DYT_CARRIER_WIDE = 2
};

/* For a model that has to run in `dtype`. */
DYT_API dyt_status dyt_carrier_choose(dyt_dtype dtype, dyt_carrier_form form,
                                      dyt_carrier_settings* settings);

/* For the plain form: the factor for each principal direction of the stream, from its eigenvalue.
 * It shrinks the large directions, so that no channel leaves the straight part of the curve. */
DYT_API dyt_status dyt_carrier_scales(int64_t count, const double* eigenvalues, double* scales);

/* For the measuring form: raises the compensator for a stream whose directions have these small
 * spreads, where float32's rounding would otherwise swamp the measurement. */
DYT_API dyt_status dyt_carrier_balance(int64_t count, const double* spreads,
                                       dyt_carrier_settings* settings);

/* All three are finite, and alpha, gain and shift are above 0. */
typedef struct dyt_carrier_layer {
  double alpha;
  double gain;
  double shift;
} dyt_carrier_layer;

/* The layer under which a token of the usual `sigma` needs no offset. `spread` is the usual root
 * mean square of the signal. Both are finite and above 0. Alpha and gain are rounded to bfloat16's
 * precision, so that a cast to 16 bits leaves the slope as it is. */
DYT_API dyt_status dyt_carrier_make_layer(const dyt_carrier_settings* settings, double spread,
                                          double sigma, dyt_carrier_layer* layer);

/* Multiplies alpha by `factor`, as far as the slack allows, and divides the gain to match. Both are
 * rounded as above. `factor` is finite. */
DYT_API dyt_status dyt_carrier_stretch(const dyt_carrier_settings* settings, double factor,
                                       dyt_carrier_layer* layer);

enum { DYT_CARRIER_SPARE_NEURONS = 6 };

/* For the plain forms: neurons through which a feed-forward block sees the offset. Neuron i's input
 * is slopes[i] * (the mean of the layer's output) + biases[i]. Each turns on at a higher offset
 * than the last. Both arrays have DYT_CARRIER_SPARE_NEURONS entries. */
DYT_API dyt_status dyt_carrier_hinges(const dyt_carrier_layer* layer, double* slopes,
                                      double* biases);

/* The offset for each sigma, if the signal is small. A sigma too small for the steepest point of
 * the curve gets an offset near that point. offsets may be sigmas itself. */
DYT_API dyt_status dyt_carrier_offsets(const dyt_carrier_layer* layer, int64_t count,
                                       const double* sigmas, double* offsets);

/* The same for tokens of a real width, by Newton's method. signal and probe are dense, tokens x
 * channels. A token's slope is the sum of probe[i] * output[i], so each row of probe must sum to 0,
 * and to 1 when multiplied by the row of signal. */
DYT_API dyt_status dyt_carrier_token_offsets(const dyt_carrier_layer* layer, int64_t tokens,
                                             int64_t channels, const float* signal,
                                             const float* probe, const double* sigmas,
                                             double* offsets, const dyt_executor* executor);

#ifdef __cplusplus
}
#endif

#endif
