// Forward passes whose tensors differ in dtype, and add_forward without a sum.
#include "oracle.hpp"
#include "problem.hpp"

namespace {

using namespace oracle;
using std::int64_t;

DYT_ON_EVERY_BACKEND(Mixed);

constexpr dyt_dtype kMixing[] = {DYT_FLOAT32, DYT_BFLOAT16, DYT_FLOAT16};
// Rows and images that end inside a vector, and that are longer than a buffer.
constexpr dyt_shape kShapes[] = {{3, 37, 1}, {2, 1061, 1}, {2, 3, 21}, {1, 2, 1030}};

// The problem's tolerances follow its dtype, which is y's. Its parameters are float32.
Problem problem_of(dyt_dtype x, dyt_dtype residual, dyt_dtype y, unsigned seed) {
  Problem p{static_cast<dyt_squash>(seed % DYT_SQUASH_COUNT), y, kShapes[seed % 4], seed % 3,
            DYT_FLOAT32};
  p.x = Array::normal(x, p.span, p.random, 3);
  p.other = Array::normal(residual, p.span, p.random);
  p.has_bias = seed % 7 != 0;
  return p;
}

void add_without_sum(Problem& p, Array& y) {
  const dyt_layer layer = p.layer();
  dyt::check(dyt_add_forward(&layer, p.shape, p.x.in(p.stride), p.other.in(p.stride),
                             y.out(p.stride), {}, nullptr));
}

TEST_P(Mixed, ForwardIsTheFormulaRoundedOnce) {
  unsigned seed = 0;
  for (const dyt_dtype x : kMixing) {
    for (const dyt_dtype y : kMixing) {
      for (int repeat = 0; repeat < 4; ++repeat) {
        Problem p = problem_of(x, x, y, ++seed);
        p.forward();
        EXPECT_NO_THROW(p.expect_forward(p.x)) << "seed " << seed;
      }
    }
  }
}

TEST_P(Mixed, AddForwardIsTheLayerOfTheRoundedSumWhetherThatIsStoredOrNot) {
  for (unsigned seed = 0; seed < 81; ++seed) {
    Problem p = problem_of(kMixing[seed % 3], kMixing[seed / 3 % 3], kMixing[seed / 9 % 3], seed);
    p.sum = Array(kMixing[seed / 27], p.span, Problem::kUntouched);
    Array alone = p.out;
    p.add_forward();
    // Rounded to float32 first, as every sum is.
    Array expected = p.sum;
    for (int64_t i = 0; i < p.span; ++i) {
      if (i % p.stride < p.width) expected.set(i, static_cast<float>(p.x[i] + p.other[i]));
    }
    EXPECT_TRUE(p.sum == expected) << "seed " << seed;
    EXPECT_NO_THROW(p.expect_forward(expected)) << "seed " << seed;
    if (p.sum.dtype != (p.x.dtype == p.other.dtype ? p.x.dtype : DYT_FLOAT32)) continue;
    add_without_sum(p, alone);
    EXPECT_TRUE(alone == p.out) << "seed " << seed;
  }
}

TEST_P(Mixed, AnOutputMayBeAnInputWithElementsOfItsSize) {
  for (const dyt_dtype dtype : kDtypes) {
    for (const dyt_shape& shape : kShapes) {
      Problem p{DYT_TANH, dtype, shape};
      p.add_forward();
      for (Array Problem::*input : {&Problem::x, &Problem::other}) {
        Problem again = p;
        add_without_sum(again, again.*input);
        (again.*input).set(-1, Problem::kUntouched);
        EXPECT_TRUE(again.*input == p.out);
      }
    }
  }
  Problem p = problem_of(DYT_BFLOAT16, DYT_FLOAT32, DYT_FLOAT16, 9);
  p.sum = p.other;
  p.add_forward();
  const dyt_layer layer = p.layer();
  dyt::check(dyt_add_forward(&layer, p.shape, p.x.in(p.stride), p.other.in(p.stride),
                             {p.x.data(), p.stride, DYT_FLOAT16}, p.other.out(p.stride), nullptr));
  EXPECT_TRUE(p.other == p.sum);
  EXPECT_EQ(std::memcmp(p.x.data(), p.out.data(), p.span * 2), 0);
}

TEST(MixedArguments, ANarrowerOutputCannotBeItsInput) {
  std::vector<float> x(8);
  const dyt::Output narrower(reinterpret_cast<dyt::float16*>(x.data()), 8);
  EXPECT_THROW(dyt::forward(dyt::Layer<>{}, {2, 4}, x, narrower), std::invalid_argument);
  EXPECT_STREQ(dyt_last_error(), "y overlaps x in memory");
}

TEST(MixedArguments, TheCppApiMixesAndLeavesOutTheSum) {
  const std::vector<float> x{0.25F, -3};
  std::vector<dyt::float16> y(2);
  dyt::add_forward(dyt::Layer<>{.alpha = 1, .squash = dyt::Squash::hardtanh}, {1, 2}, x, x, y);
  EXPECT_EQ(decode_half(DYT_FLOAT16, y[0].bits), 0.5);
  EXPECT_EQ(decode_half(DYT_FLOAT16, y[1].bits), -1);
}

TEST(MixedArguments, CudaNamesWhatOnlyTheCpuDoes) {
  Problem p = problem_of(DYT_FLOAT32, DYT_FLOAT32, DYT_FLOAT16, 12);
  const dyt_layer layer = p.layer();
  const dyt_tensor x = p.x.in(p.stride);
  EXPECT_EQ(dyt_cuda_forward(&layer, p.shape, x, p.out.out(p.stride), {}), DYT_ERROR_ARGUMENT);
  EXPECT_STREQ(dyt_last_error(), "y is float16, but x is float32; only the CPU's calls mix dtypes");
  const dyt_output y = p.other.out(p.stride);
  EXPECT_EQ(dyt_cuda_add_forward(&layer, p.shape, x, x, y, p.sum.out(p.stride), {}),
            DYT_ERROR_ARGUMENT);
  EXPECT_EQ(dyt_cuda_add_forward(&layer, p.shape, x, x, y, {}, {}), DYT_ERROR_ARGUMENT);
  EXPECT_STREQ(dyt_last_error(), "sum is NULL; only the CPU's call can leave it out");
}

}  // namespace
