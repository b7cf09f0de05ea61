/* y = weight * squash(alpha * x + shift) + bias, and its gradients.
 *
 * These calls allocate nothing, may run on many threads at once, and give the same bits whatever
 * the executor. DYT_ERROR_ARGUMENT reports an unknown dtype or squash, a negative size or stride,
 * a tensor past 2^60 bytes, a missing or misaligned pointer, dtypes that do not mix, or an overlap
 * not allowed below. DYT_ERROR_INTERNAL reports that the executor failed. */
#ifndef DYT_LAYER_H
#define DYT_LAYER_H

#include "dyt/base.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Dense values in the dtype of x; float32 also mixes with either 16-bit type, both ways.
 * NULL data means absent. */
typedef struct dyt_parameter {
  const void* data;
  dyt_dtype dtype;
} dyt_parameter;

typedef struct dyt_layer {
  dyt_squash squash;
  dyt_parameter alpha;  /* one value, unless a dyt_form says otherwise */
  dyt_parameter weight; /* one a channel; optional */
  dyt_parameter bias;   /* one a channel; optional */
  dyt_parameter shift;  /* one value; optional */
} dyt_layer;

/* Where gradients go, each in its parameter's dtype. NULL skips one. They are overwritten. */
typedef struct dyt_gradients {
  void* alpha;
  void* weight;
  void* bias;
  void* shift;
} dyt_gradients;

/* float32, bfloat16 and float16 mix: x and y may each be any of them, and y is rounded once.
 * y may be x itself, if their elements are of one size. */
DYT_API dyt_status dyt_forward(const dyt_layer* layer, dyt_shape shape, dyt_tensor x, dyt_output y,
                               const dyt_executor* executor);

/* sum = x + residual and y = DyT(sum), in one pass. The four mix dtypes as in dyt_forward, and each
 * output may be an input itself, if their elements are of one size. y is the DyT of the sum as it
 * was rounded. With NULL data in sum no sum is stored, and y is as if sum had the dtype that x and
 * residual share, or else float32. */
DYT_API dyt_status dyt_add_forward(const dyt_layer* layer, dyt_shape shape, dyt_tensor x,
                                   dyt_tensor residual, dyt_output y, dyt_output sum,
                                   const dyt_executor* executor);

/* The bytes of workspace that dyt_backward needs, for any rows and inner. 0 if channels is not
 * between 0 and 2^40. */
DYT_API size_t dyt_backward_workspace_size(int64_t channels);

/* Every gradient in one pass over x and dy. No output may overlap anything else. The workspace is
 * aligned to 8 bytes, and its contents do not matter. After dyt_add_forward, pass sum as x.
 * Calls that run at once need a workspace each. DYT_ERROR_ARGUMENT also reports dy or dx in another
 * dtype than x, a workspace that is too small, more than 2^40 channels, and a gradient of a
 * parameter that the layer lacks. */
DYT_API dyt_status dyt_backward(const dyt_layer* layer, dyt_shape shape, dyt_tensor x,
                                dyt_tensor dy, dyt_output dx, const dyt_gradients* gradients,
                                void* workspace, size_t workspace_size,
                                const dyt_executor* executor);

/* The forms beyond one alpha, and one weight and bias for all rows. A member left at 0, or a NULL
 * form, means what it does in dyt_forward. */
typedef struct dyt_form {
  size_t struct_size;        /* sizeof(dyt_form), so that a later release can add members */
  int32_t alpha_per_channel; /* whether alpha, and its gradient, have a value for each channel */
  int32_t shift_per_channel;
  /* The rows are this many examples, one after another, with equally many rows each. */
  int64_t examples;
  /* How many elements lie from the start of one example's weight to the next one's, as in a slice
   * of adaLN's modulation. Its gradient is then dense, examples x channels. With 0 they share it.
   */
  int64_t weight_stride;
  int64_t bias_stride;
} dyt_form;

/* The three calls above, in any form. DYT_ERROR_ARGUMENT also reports a negative member of the
 * form, and examples that do not divide the rows. */
DYT_API dyt_status dyt_form_forward(const dyt_form* form, const dyt_layer* layer, dyt_shape shape,
                                    dyt_tensor x, dyt_output y, const dyt_executor* executor);
DYT_API dyt_status dyt_form_add_forward(const dyt_form* form, const dyt_layer* layer,
                                        dyt_shape shape, dyt_tensor x, dyt_tensor residual,
                                        dyt_output y, dyt_output sum, const dyt_executor* executor);
DYT_API dyt_status dyt_form_backward(const dyt_form* form, const dyt_layer* layer, dyt_shape shape,
                                     dyt_tensor x, dyt_tensor dy, dyt_output dx,
                                     const dyt_gradients* gradients, void* workspace,
                                     size_t workspace_size, const dyt_executor* executor);

/* The bytes of workspace that dyt_form_backward needs, for any rows and inner. 0 if the form is
 * wrong, or if examples x channels is not between 0 and 2^40. */
DYT_API size_t dyt_form_workspace_size(const dyt_form* form, int64_t channels);

/* The kernels in use, such as "highway-avx2" or "portable-neon". */
DYT_API const char* dyt_backend(void);
/* The back ends that this machine can run, fastest first, then NULL. */
DYT_API const char* dyt_backend_at(int32_t index);
/* Switches the whole process to one of those. Calls under way finish on the old one.
 * DYT_ERROR_ARGUMENT reports any other name. */
DYT_API dyt_status dyt_set_backend(const char* name);

#ifdef __cplusplus
}
#endif

#endif
