// An alpha and a shift for each channel, and a weight and a bias for each example.
#include "oracle.hpp"
#include "problem.hpp"

namespace {

using namespace oracle;

DYT_ON_EVERY_BACKEND(LayerForms);

TEST_P(LayerForms, MatchTheFormulaForEverySquashDtypeAndLayout) {
  for (dyt_squash which = 0; which < DYT_SQUASH_COUNT; ++which) {
    for (const dyt_dtype dtype : kDtypes) {
      for (const dyt_shape shape : {dyt_shape{4, 7, 1}, {6, 97, 1}, {2, 3, 49}}) {
        Problem{.which = which,
                .dtype = dtype,
                .shape = shape,
                .has_shift = true,
                .forms = kEveryForm,
                .examples = 2}
            .expect_all();
      }
    }
  }
}

TEST_P(LayerForms, MatchTheFormulaInEveryMixOnRandomProblems) {
  std::mt19937 random(5);
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  for (int seed = 0; seed < 96; ++seed) {
    const std::int64_t examples = 1 + below(4);
    const dyt_dtype dtype = below(4);
    Problem{.which = below(DYT_SQUASH_COUNT),
            .dtype = dtype,
            .shape = {examples * below(4), 1 + below(70), below(3) > 0 ? 1 : 1 + below(20)},
            .gap = below(3),
            .parameter_dtype = dtype == DYT_FLOAT64 || below(2) == 0 ? dtype : DYT_FLOAT32,
            .has_weight = below(4) > 0,
            .has_bias = below(4) > 0,
            .seed = static_cast<unsigned>(seed),
            .has_shift = below(3) > 0,
            .forms = seed % 16,
            .examples = examples}
        .expect_all();
  }
}

TEST_P(LayerForms, MatchTheFormulaAcrossTilesAndChunks) {
  const dyt::ThreadPool pool(2);
  int forms = kEveryForm;
  for (const dyt_shape shape : {dyt_shape{4, 2100, 1}, {1400, 96, 1}, {2, 600, 3}, {2, 5, 14000}}) {
    Problem{.which = DYT_HARDTANH,
            .dtype = DYT_BFLOAT16,
            .shape = shape,
            .has_shift = true,
            .forms = forms,
            .examples = 2}
        .expect_all(pool.executor());
    forms = forms == kEveryForm ? kShifts | kWeights : kEveryForm;
  }
}

TEST_P(LayerForms, MixTheDtypesOfXAndY) {
  for (const dyt_shape shape : {dyt_shape{2, 1100, 1}, {2, 3, 5}}) {
    Problem problem{.which = DYT_TANH,
                    .dtype = DYT_FLOAT32,
                    .shape = shape,
                    .has_shift = true,
                    .forms = kEveryForm,
                    .examples = 2};
    Array narrow = Array::normal(DYT_BFLOAT16, problem.span, problem.random);
    const dyt_layer layer = problem.layer();
    dyt::check(dyt_form_forward(&problem.form, &layer, shape, narrow.in(problem.stride),
                                problem.out.out(problem.stride), nullptr));
    problem.expect_forward(narrow);
  }
}

TEST(Forms, TheCppApiReadsSlicesOfAModulationInPlace) {
  const std::vector<float> x{1, 1, 1, 1};
  const std::vector<float> alphas{0.25, 0.5};
  const std::vector<float> modulation{2, 3, 10, 20, 4, 5, 30, 40};  // weight, then bias
  const dyt::Layer<> layer{.weight = modulation,
                           .bias = std::span(modulation).subspan(2),
                           .squash = dyt::Squash::hardtanh,
                           .alphas = alphas,
                           .examples = {2, 4, 4}};
  std::vector<float> out(4);
  dyt::forward(layer, {2, 2}, x, out);
  EXPECT_EQ(out, (std::vector<float>{10.5, 21.5, 31, 42.5}));

  std::vector<float> dweight(4);
  std::vector<float> dalphas(2);
  dyt::Gradients<> gradients{.weight = dweight, .alphas = dalphas};
  dyt::Workspace workspace(layer, 2);
  dyt::backward(layer, {2, 2}, x, x, out, gradients, workspace);
  EXPECT_EQ(dweight, (std::vector<float>{0.25, 0.5, 0.25, 0.5}));
  EXPECT_EQ(dalphas, (std::vector<float>{6, 8}));

  dyt::Layer<> overrun = layer;
  overrun.examples.bias_stride = 5;
  EXPECT_THROW(dyt::forward(overrun, {2, 2}, x, out), std::invalid_argument);
}

TEST(Forms, EachFaultIsNamed) {
  const auto error_after = [](auto change) -> std::string {
    Problem problem{.which = DYT_TANH,
                    .dtype = DYT_FLOAT32,
                    .shape = {4, 8, 1},
                    .forms = kEveryForm,
                    .examples = 2};
    dyt_layer layer = problem.layer();
    change(problem, layer);
    const dyt_status status = dyt_form_forward(&problem.form, &layer, problem.shape,
                                               problem.x.in(8), problem.out.out(8), nullptr);
    return status == DYT_ERROR_ARGUMENT ? dyt_last_error() : "";
  };
  EXPECT_EQ(error_after([](Problem& p, dyt_layer&) { p.form.examples = 3; }),
            "4 rows do not divide into 3 examples");
  EXPECT_TRUE(error_after([](Problem& p, dyt_layer&) { p.form.bias_stride = -8; }).ends_with("-8"));
  EXPECT_TRUE(error_after([](Problem& p, dyt_layer&) {
                p.form.struct_size = 0;
              }).starts_with("form->struct_size"));
  EXPECT_EQ(error_after([](Problem& p, dyt_layer& layer) { layer.bias.data = p.out.data(8); }),
            "y overlaps bias in memory");
  const dyt_form huge{sizeof(dyt_form), 0, 0, std::int64_t{1} << 40, 1, 1};
  EXPECT_EQ(dyt_form_workspace_size(&huge, 2), 0);
}

}  // namespace
