/* Calls every function of the ABI from strict C99, and pins the layouts and values that programs
 * have compiled in. .ci/library checks that a shared library exports these functions and no more.
 */
#include <dyt/dyt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int failures = 0;

static void expect(int holds, const char* condition) {
  if (holds) return;
  printf("FAILED: %s (last error: %s)\n", condition, dyt_last_error());
  ++failures;
}

#define EXPECT(condition) expect(condition, #condition)
#define SUCCEEDS(call) EXPECT((call) == DYT_OK)
#define ENDS_WITH(type, member, offset, size) \
  EXPECT(offsetof(type, member) == (offset) && sizeof(type) == (size))

static int near(double a, double b) { return a - b < 1e-5 && b - a < 1e-5; }
static int same(const char* a, const char* b) { return a != NULL && strcmp(a, b) == 0; }

static const dyt_shape shape = {2, 2, 1};
static const float values[4] = {-1, 1, 3, -3};
static const dyt_tensor x = {values, 2, DYT_FLOAT32};

static void layouts_are_frozen(void) {
  if (sizeof(void*) != 8) return;
  ENDS_WITH(dyt_shape, inner, 16, 24);
  ENDS_WITH(dyt_tensor, dtype, 16, 24);
  ENDS_WITH(dyt_output, dtype, 16, 24);
  ENDS_WITH(dyt_executor, context, 8, 16);
  ENDS_WITH(dyt_parameter, dtype, 8, 16);
  ENDS_WITH(dyt_layer, shift, 56, 72);
  ENDS_WITH(dyt_gradients, shift, 24, 32);
  ENDS_WITH(dyt_cuda_stream, handle, 8, 16);
  ENDS_WITH(dyt_quantization, zero_point, 4, 8);
  ENDS_WITH(dyt_int8_table, values, 0, 256);
  ENDS_WITH(dyt_carrier_layer, shift, 16, 24);
  ENDS_WITH(dyt_activity, squared_deviations, 32, 40);
  ENDS_WITH(dyt_curve_summary, sigma_max, 72, 80);
  ENDS_WITH(dyt_curve_shape, bend, 40, 48);
  ENDS_WITH(dyt_layer_fit, error, 8, 16);
  /* These may grow. */
  EXPECT(offsetof(dyt_stream, embedding_rms) == 32 && offsetof(dyt_site, input_rms) == 16);
  EXPECT(offsetof(dyt_start, weight) == 16 && offsetof(dyt_form, bias_stride) == 32);
}

static void constants_are_frozen(void) {
  EXPECT(DYT_ERROR_ARGUMENT == 1 && DYT_ERROR_DEVICE == 4 && DYT_RMSNORM == 1);
  EXPECT(DYT_ISRU == 4 && same(dyt_squash_name(1), "erf"));
  EXPECT(DYT_FLOAT64 == 3 && same(dyt_dtype_name(1), "bfloat16"));
  EXPECT(DYT_RECIPE_LLM_LOW_ATTENTION == 3 && same(dyt_recipe_name(2), "llm"));
  EXPECT(DYT_ROLE_STEM == 11 && same(dyt_role_name(3), "final"));
}

/* hardtanh(x / 2) is {-0.5, 0.5, 1, -1}. */
static void the_layer_runs(void) {
  const float alpha = 0.5F, weight[2] = {2, 4};
  float out[4], sums[4], d_alpha = 0, d_weight[2];
  const dyt_output y = {out, 2, DYT_FLOAT32}, sum = {sums, 2, DYT_FLOAT32};
  const dyt_layer layer = {
      .squash = DYT_HARDTANH, .alpha = {&alpha, DYT_FLOAT32}, .weight = {weight, DYT_FLOAT32}};
  const dyt_gradients gradients = {.alpha = &d_alpha, .weight = d_weight};
  const dyt_cuda_stream nowhere = {-1, NULL};
  const size_t size = dyt_backward_workspace_size(2);
  void* workspace = malloc(size);
  dyt_executor* pool = NULL;

  SUCCEEDS(dyt_pool_create(2, &pool));
  SUCCEEDS(dyt_set_backend(dyt_backend_at(0)));
  SUCCEEDS(dyt_forward(&layer, shape, x, y, pool));
  EXPECT(out[0] == -1 && out[1] == 2 && out[2] == 2 && out[3] == -4);
  SUCCEEDS(dyt_add_forward(&layer, shape, x, x, y, sum, pool));
  EXPECT(out[0] == -2 && sums[3] == -6);
  SUCCEEDS(dyt_backward(&layer, shape, x, x, y, &gradients, workspace, size, pool));
  EXPECT(out[1] == 2 && out[2] == 0 && d_alpha == 6 && d_weight[0] == 3.5F);
  EXPECT(dyt_forward(NULL, shape, x, y, pool) == DYT_ERROR_ARGUMENT);
  EXPECT(same(dyt_last_error(), "layer is NULL"));
  dyt_pool_destroy(pool);

  EXPECT(dyt_cuda_workspace_size(shape) > 0);
  EXPECT(dyt_cuda_forward(&layer, shape, x, y, nowhere) == DYT_ERROR_ARGUMENT);
  EXPECT(dyt_cuda_add_forward(&layer, shape, x, x, y, sum, nowhere) == DYT_ERROR_ARGUMENT);
  EXPECT(dyt_cuda_backward(&layer, shape, x, x, y, &gradients, workspace, size, nowhere) ==
         DYT_ERROR_ARGUMENT);
  free(workspace);
}

/* Each row is an example. hardtanh(alphas * x) is {-0.5, 0.25, 1, -0.75}. */
static void the_other_forms_run(void) {
  const float alphas[2] = {0.5F, 0.25F}, modulation[5] = {2, 4, 0, 6, 8};
  float out[4], sums[4], d_alphas[2], d_weights[4];
  const dyt_output y = {out, 2, DYT_FLOAT32}, sum = {sums, 2, DYT_FLOAT32};
  const dyt_form form = {
      .struct_size = sizeof form, .alpha_per_channel = 1, .examples = 2, .weight_stride = 3};
  const dyt_layer layer = {
      .squash = DYT_HARDTANH, .alpha = {alphas, DYT_FLOAT32}, .weight = {modulation, DYT_FLOAT32}};
  const dyt_gradients gradients = {.alpha = d_alphas, .weight = d_weights};
  const dyt_cuda_stream nowhere = {-1, NULL};
  const size_t size = dyt_form_workspace_size(&form, 2);
  void* workspace = malloc(size);

  SUCCEEDS(dyt_form_forward(&form, &layer, shape, x, y, NULL));
  EXPECT(out[0] == -1 && out[1] == 1 && out[2] == 6 && out[3] == -6);
  SUCCEEDS(dyt_form_add_forward(&form, &layer, shape, x, x, y, sum, NULL));
  EXPECT(out[1] == 2 && out[3] == -8 && sums[3] == -6);
  SUCCEEDS(dyt_form_backward(&form, &layer, shape, x, x, y, &gradients, workspace, size, NULL));
  EXPECT(out[3] == -6 && d_alphas[0] == 2 && d_alphas[1] == 76 && d_weights[3] == 2.25F);

  EXPECT(dyt_cuda_form_workspace_size(&form, shape) > 0);
  EXPECT(dyt_cuda_form_forward(&form, &layer, shape, x, y, nowhere) == DYT_ERROR_ARGUMENT);
  EXPECT(dyt_cuda_form_add_forward(&form, &layer, shape, x, x, y, sum, nowhere) ==
         DYT_ERROR_ARGUMENT);
  EXPECT(dyt_cuda_form_backward(&form, &layer, shape, x, x, y, &gradients, workspace, size,
                                nowhere) == DYT_ERROR_ARGUMENT);
  free(workspace);
}

/* Steps of 1/2 go in, and hardtanh(x / 2) comes out in steps of 1/100. */
static void the_int8_layer_runs(void) {
  const float alpha = 0.5F;
  const dyt_layer layer = {.squash = DYT_HARDTANH, .alpha = {&alpha, DYT_FLOAT32}};
  const dyt_quantization in = {0.5F, 0}, out = {0.01F, 3};
  dyt_int8_table table;
  int8_t bytes[3] = {-128, 0, 1};
  SUCCEEDS(dyt_int8_make_table(&layer, in, out, &table));
  SUCCEEDS(dyt_int8_forward(&table, 3, bytes, bytes, NULL));
  EXPECT(bytes[0] == -97 && bytes[1] == 3 && bytes[2] == 28);
}

/* A token of the usual sigma needs no offset, and a larger one a positive offset. */
static void the_carrier_has_its_rules(void) {
  const dyt_carrier_layer layer = {0.01, 238.1, 1};
  const double sigmas[2] = {1, 2};
  double offsets[2];
  SUCCEEDS(dyt_carrier_offsets(&layer, 2, sigmas, offsets));
  EXPECT(offsets[0] * offsets[0] < 0.1 && offsets[1] > 10);
}

static void recipes_give_the_published_values(void) {
  const dyt_stream stream = {.struct_size = sizeof stream, .width = 4096, .reads_tokens = 1};
  const dyt_site site = {.struct_size = sizeof site, .role = DYT_ROLE_ATTENTION};
  dyt_start start = {.struct_size = sizeof start};
  dyt_recipe chosen = DYT_RECIPE_AUTO;
  double scale = 0;
  SUCCEEDS(dyt_recipe_choose(&stream, &chosen, NULL));
  SUCCEEDS(dyt_recipe_start(chosen, &stream, &site, &start));
  SUCCEEDS(dyt_recipe_alpha_step(&stream, &site, &scale));
  SUCCEEDS(dyt_recipe_stream_scale(chosen, &stream, &scale));
  EXPECT(chosen == DYT_RECIPE_LLM && near(start.alpha, 0.8) && start.weight == 1 && scale == 64);
}

static void statistics_are_counted(void) {
  dyt_activity activity = {0};
  SUCCEEDS(dyt_activity_add(&activity, shape, x, 1, 0));
  EXPECT(near(dyt_activity_std(&activity), 2.236068));
  EXPECT(dyt_activity_saturated_share(&activity) == 0.5);
}

/* The norm of two channels is the sign of x, which a steep tanh nearly is. */
static void a_curve_is_fitted(void) {
  dyt_curve* curve = NULL;
  dyt_curve_summary summary = {0};
  dyt_curve_shape fitted = {0};
  dyt_layer_fit fit = {0};
  double peak[2] = {0}, weight[2] = {0};
  SUCCEEDS(dyt_curve_create(DYT_LAYERNORM, 2, 0, 0, &curve));
  SUCCEEDS(dyt_curve_add(curve, shape, x, NULL, NULL, NULL));
  SUCCEEDS(dyt_curve_summarize(curve, &summary));
  SUCCEEDS(dyt_curve_channels(curve, NULL, peak));
  SUCCEEDS(dyt_curve_fit_shape(curve, DYT_TANH, &fitted));
  SUCCEEDS(dyt_curve_fit_layer(curve, DYT_TANH, &fit, weight, NULL, NULL));
  EXPECT(summary.tokens == 2 && near(summary.line_slope, 0.4) && peak[1] == 3);
  EXPECT(fitted.error < 0.01 && fit.error < 0.01 && weight[0] > 1 && weight[0] < 1.1);
  dyt_curve_destroy(curve);
}

int main(void) {
  const char* cuda = dyt_cuda_architectures();
  printf("dyt %s, %s, CUDA: %s\n", dyt_version(), dyt_backend(), cuda != NULL ? cuda : "none");
  layouts_are_frozen();
  constants_are_frozen();
  the_layer_runs();
  the_other_forms_run();
  the_int8_layer_runs();
  the_carrier_has_its_rules();
  recipes_give_the_published_values();
  statistics_are_counted();
  a_curve_is_fitted();
  return failures == 0 ? 0 : 1;
}
