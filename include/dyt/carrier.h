/* The offset at which a DyT stands in for a norm, when the stream carries each token's scale.
 *
 * A token's channels hold signal[i] + offset. The layer gain * (tanh(alpha * x + shift) -
 * tanh(shift)) then has the slope gain * alpha / cosh(alpha * offset + shift)^2 for that token,
 * and the right offset makes this 1 / sigma, as in the norm. An engine needs it at the entrance of
 * a stream, and at a norm that was kept. */
#ifndef DYT_CARRIER_H
#define DYT_CARRIER_H

#include "dyt/base.h"

#ifdef __cplusplus
extern "C" {
#endif

/* All three are finite and above 0. */
typedef struct dyt_carrier_layer {
  double alpha;
  double gain;
  double shift;
} dyt_carrier_layer;

/* The offset for each sigma, if the signal is small. A sigma too small for the steepest point of
 * the curve gets an offset near that point. offsets may be sigmas itself.
 *
 * It is safe from any thread. DYT_ERROR_ARGUMENT reports a NULL pointer, a negative count, or a
 * layer outside its range, and nothing is written then. */
DYT_API dyt_status dyt_carrier_offsets(const dyt_carrier_layer* layer, int64_t count,
                                       const double* sigmas, double* offsets);

#ifdef __cplusplus
}
#endif

#endif
