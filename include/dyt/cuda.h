/* The calls of layer.h on an NVIDIA GPU, with the same rules. This needs no CUDA header.
 *
 * Every pointer inside the structures, alpha's too, is to memory of the stream's device. A call
 * queues kernels and returns: it allocates nothing, never synchronises, can be captured in a CUDA
 * graph, and leaves the thread's current device as it was. The same shape and alignment give the
 * same bits. DYT_ERROR_ARGUMENT also reports float64, tensors that differ in dtype, a sum whose
 * data is NULL, and more than 2^40 elements or channels. DYT_ERROR_DEVICE reports a launch that
 * CUDA refused; the outputs are then unspecified. */
#ifndef DYT_CUDA_H
#define DYT_CUDA_H

#include "dyt/layer.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct dyt_cuda_stream {
  int32_t device;
  void* handle; /* a cudaStream_t of that device; NULL is its legacy default stream */
} dyt_cuda_stream;

DYT_API dyt_status dyt_cuda_forward(const dyt_layer* layer, dyt_shape shape, dyt_tensor x,
                                    dyt_output y, dyt_cuda_stream stream);

DYT_API dyt_status dyt_cuda_add_forward(const dyt_layer* layer, dyt_shape shape, dyt_tensor x,
                                        dyt_tensor residual, dyt_output y, dyt_output sum,
                                        dyt_cuda_stream stream);

/* The bytes of workspace that dyt_cuda_backward needs for this shape. 0 if it refuses the shape. */
DYT_API size_t dyt_cuda_workspace_size(dyt_shape shape);

/* The workspace is in use until the stream has passed this call. */
DYT_API dyt_status dyt_cuda_backward(const dyt_layer* layer, dyt_shape shape, dyt_tensor x,
                                     dyt_tensor dy, dyt_output dx, const dyt_gradients* gradients,
                                     void* workspace, size_t workspace_size,
                                     dyt_cuda_stream stream);

/* The four calls above, in any form. */
DYT_API dyt_status dyt_cuda_form_forward(const dyt_form* form, const dyt_layer* layer,
                                         dyt_shape shape, dyt_tensor x, dyt_output y,
                                         dyt_cuda_stream stream);
DYT_API dyt_status dyt_cuda_form_add_forward(const dyt_form* form, const dyt_layer* layer,
                                             dyt_shape shape, dyt_tensor x, dyt_tensor residual,
                                             dyt_output y, dyt_output sum, dyt_cuda_stream stream);
DYT_API size_t dyt_cuda_form_workspace_size(const dyt_form* form, dyt_shape shape);
DYT_API dyt_status dyt_cuda_form_backward(const dyt_form* form, const dyt_layer* layer,
                                          dyt_shape shape, dyt_tensor x, dyt_tensor dy,
                                          dyt_output dx, const dyt_gradients* gradients,
                                          void* workspace, size_t workspace_size,
                                          dyt_cuda_stream stream);

/* What the kernels were compiled for, such as "sm_90 compute_80". NULL in a build without CUDA. */
DYT_API const char* dyt_cuda_architectures(void);

#ifdef __cplusplus
}
#endif

#endif
