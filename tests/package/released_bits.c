/* Prints a hash of the layer's results for each squash, through the calls of the first release.
 * released_bits.txt is what it printed with that release's library, on x86-64. */
#include <dyt/dyt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { kCount = 3 * 70 };

typedef union {
  double wide[kCount];
  float single[kCount];
  uint16_t half[kCount];
} values;

static uint32_t state = 1;

/* Both signs, and sizes from 1/8 to 2 in every dtype. */
static void fill(values* to, dyt_dtype dtype) {
  for (int i = 0; i < kCount; ++i) {
    state = state * 1664525 + 1013904223;
    const uint32_t sign = (state >> 16) & 0x8000, bits = state >> 12;
    const double value = (sign ? -1 : 1) * (0.125 + (bits & 0x7ffff) / 280000.0);
    if (dtype == DYT_FLOAT64) to->wide[i] = value;
    if (dtype == DYT_FLOAT32) to->single[i] = (float)value;
    if (dtype == DYT_BFLOAT16) to->half[i] = (uint16_t)(sign | (0x3e00 + (bits & 0x1ff)));
    if (dtype == DYT_FLOAT16) to->half[i] = (uint16_t)(sign | (0x3000 + (bits & 0xfff)));
  }
}

static void absorb(uint64_t* hash, dyt_status status, const values* results, size_t count) {
  if (status != DYT_OK) exit(puts(dyt_last_error()) | 1);
  for (size_t i = 0; i < count * sizeof *results; ++i) {
    *hash = (*hash ^ ((const unsigned char*)results)[i]) * 0x100000001b3;
  }
}

static void run(uint64_t* hash, dyt_squash squash, dyt_dtype dtype, dyt_shape shape) {
  values in[5], out[6] = {{{0}}};
  for (int i = 0; i < 5; ++i) fill(&in[i], dtype);
  const dyt_layer layer = {squash,
                           {&in[2], dtype},
                           {&in[3], dtype},
                           {&in[4], dtype},
                           {squash == DYT_ERF ? in : NULL, dtype}};
  const dyt_tensor x = {&in[0], 70, dtype}, other = {&in[1], 70, dtype};
  const dyt_output y = {&out[0], 70, dtype}, sum = {&out[1], 70, dtype};
  const dyt_gradients gradients = {&out[2], &out[3], &out[4], squash == DYT_ERF ? &out[5] : NULL};
  const size_t size = dyt_backward_workspace_size(shape.channels);
  void* workspace = malloc(size);
  absorb(hash, dyt_forward(&layer, shape, x, y, NULL), out, 1);
  absorb(hash, dyt_add_forward(&layer, shape, x, other, y, sum, NULL), out, 2);
  absorb(hash, dyt_backward(&layer, shape, x, other, y, &gradients, workspace, size, NULL), out, 6);
  free(workspace);
}

int main(void) {
  /* The one back end that every build has on every x86-64 processor. */
  if (dyt_set_backend("portable-sse2") != DYT_OK) return puts(dyt_last_error()) | 1;
  for (dyt_squash squash = DYT_TANH; squash <= DYT_ISRU; ++squash) {
    uint64_t hash = 0;
    for (dyt_dtype dtype = DYT_FLOAT32; dtype <= DYT_FLOAT64; ++dtype) {
      run(&hash, squash, dtype, (dyt_shape){3, 70, 1});
      run(&hash, squash, dtype, (dyt_shape){3, 2, 35});
    }
    printf("%s %016" PRIx64 "\n", dyt_squash_name(squash), hash);
  }
  return 0;
}
