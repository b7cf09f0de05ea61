/* The layer from int8 to int8, on the CPU. Without a weight and a bias an output depends on one
 * input alone, so the layer is a table of 256 values.
 *
 * These calls allocate nothing, and may run on many threads at once. */
#ifndef DYT_INT8_H
#define DYT_INT8_H

#include "dyt/layer.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The integer q stands for scale * (q - zero_point). */
typedef struct dyt_quantization {
  float scale;        /* positive and finite */
  int32_t zero_point; /* -128 to 127 */
} dyt_quantization;

/* The output for the input q is values[(uint8_t)q]. It may be copied and stored. */
typedef struct dyt_int8_table {
  int8_t values[256];
} dyt_int8_table;

/* For each q, squash(alpha * x.scale * (q - x.zero_point) + shift) / y.scale is computed in double,
 * rounded to nearest even, added to y.zero_point, and clipped to -128 to 127. alpha and shift may
 * have any dtype. DYT_ERROR_ARGUMENT reports a NULL or misaligned pointer, an unknown dtype or
 * squash, a layer with a weight or a bias, an alpha or shift that is not finite, and a scale or
 * zero point out of range. */
DYT_API dyt_status dyt_int8_make_table(const dyt_layer* layer, dyt_quantization x,
                                       dyt_quantization y, dyt_int8_table* table);

/* Looks up count dense values. y may be x itself. DYT_ERROR_ARGUMENT reports a NULL pointer, a
 * count that is negative or past 2^60, or any other overlap with y. DYT_ERROR_INTERNAL reports that
 * the executor failed. */
DYT_API dyt_status dyt_int8_forward(const dyt_int8_table* table, int64_t count, const int8_t* x,
                                    int8_t* y, const dyt_executor* executor);

#ifdef __cplusplus
}
#endif

#endif
