// DyT as a custom operator of ggml's CPU back end.
#pragma once

#include <ggml.h>

#include <algorithm>
#include <cstdint>
#include <dyt/layer.hpp>

// ggml calls this on each of its threads, and each takes a share of the rows.
inline void compute_dyt(ggml_tensor* y, const ggml_tensor* x, int thread, int threads,
                        void* layer) {
  const std::int64_t width = x->ne[0];
  const std::int64_t rows = ggml_nrows(x);
  const std::int64_t share = (rows + threads - 1) / threads;
  const std::int64_t first = thread * share;
  if (first >= rows) return;
  dyt::forward(*static_cast<const dyt::Layer<float>*>(layer),
               {std::min(share, rows - first), width},
               {static_cast<const float*>(x->data) + first * width, width},
               {static_cast<float*>(y->data) + first * width, width});
}

// The layer and its parameters must outlive the graph.
inline ggml_tensor* ggml_dyt(ggml_context* context, ggml_tensor* x, dyt::Layer<float>& layer) {
  GGML_ASSERT(x->type == GGML_TYPE_F32 && ggml_is_contiguous(x));
  return ggml_map_custom1(context, x, compute_dyt, GGML_N_TASKS_MAX, &layer);
}
