// The layer against its formula, over shapes, layouts and dtypes.
#include <sys/mman.h>
#include <unistd.h>

#include <memory>

#include "oracle.hpp"
#include "problem.hpp"

namespace {

using namespace oracle;
using std::int64_t;

DYT_ON_EVERY_BACKEND(Layer);

TEST_P(Layer, MatchesTheFormulaForEverySquashDtypeAndLayout) {
  unsigned seed = 0;
  for (dyt_squash which = 0; which < DYT_SQUASH_COUNT; ++which) {
    for (const dyt_dtype dtype : kDtypes) {
      for (const dyt_shape shape :
           {dyt_shape{3, 1, 1}, {3, 7, 1}, {2, 33, 1}, {2, 96, 1}, {2, 3, 2}, {2, 3, 49}}) {
        ++seed;
        for (const bool shifted : {false, true}) {
          Problem{
              .which = which, .dtype = dtype, .shape = shape, .seed = seed, .has_shift = shifted}
              .expect_all();
        }
      }
    }
  }
}

TEST_P(Layer, MatchesTheFormulaOnRandomProblems) {
  std::mt19937 random(7);
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  for (unsigned seed = 0; seed < 150; ++seed) {
    const dyt_dtype dtype = below(4);
    Problem{below(DYT_SQUASH_COUNT),
            dtype,
            {below(7), 1 + below(70), below(3) > 0 ? 1 : 1 + below(40)},
            below(2) == 0 ? 0 : below(9),
            dtype == DYT_FLOAT64 || below(2) == 0 ? dtype
            : dtype == DYT_FLOAT32                ? 1 + below(2)
                                                  : DYT_FLOAT32,
            below(3) > 0,
            below(3) > 0,
            below(4) > 0 ? 2.0 : 100.0,
            seed,
            seed % 3 == 0}
        .expect_all();
  }
}

TEST_P(Layer, MatchesTheFormulaAcrossTilesAndChunks) {
  for (const dyt_shape shape :
       {dyt_shape{17, 4100, 1}, {2, 3, 11000}, {1, 4100, 3}, {70, 2, 500}}) {
    Problem{DYT_TANH, DYT_BFLOAT16, shape, 3}.expect_all();
  }
}

TEST_P(Layer, EveryRowIsRightAround65536Rows) {
  for (const int64_t rows : {65535, 65536}) {
    Problem problem{DYT_HARDTANH, DYT_FLOAT32, {rows, 8, 1}};
    problem.forward();
    problem.expect_forward(problem.x);
    problem.backward();
    problem.expect_backward();
  }
}

TEST_P(Layer, AnEmptyInputGivesZeroGradients) {
  for (const dyt_shape shape : {dyt::Shape{0, 2520, 1}, {3, 4, 0}, {3, 0, 1}}) {
    Problem problem{DYT_ERF, DYT_FLOAT32, shape};
    problem.expect_all();
    EXPECT_EQ(problem.dalpha[0], 0);
  }
}

TEST_P(Layer, TheCppApiAddsAShiftAndGivesItsGradientAtZeroOnRequest) {
  const std::vector<float> x{1, 2};
  std::vector<float> out(2);
  dyt::forward(dyt::Layer<>{.shift = 1}, {1, 2}, x, out);
  EXPECT_NEAR(out[1], std::tanh(2.0), 1e-6);
  dyt::Gradients<> gradients;
  dyt::Workspace workspace(2);
  dyt::backward(dyt::Layer<>{.learns_shift = true}, {1, 2}, x, x, out, gradients, workspace);
  EXPECT_NEAR(gradients.shift, slope(DYT_TANH, 0.5) + 2 * slope(DYT_TANH, 1), 1e-6);
}

TEST_P(Layer, InPlaceGivesTheSameBits) {
  for (const dyt_dtype dtype : kDtypes) {
    const bool image = bytes(dtype) == 4 || dtype == DYT_FLOAT16;
    Problem problem{DYT_TANH, dtype, {5, image ? 3 : 105, image ? 35 : 1}};
    const dyt_layer layer = problem.layer();
    Array x = problem.x;
    problem.forward();
    dyt::check(dyt_forward(&layer, problem.shape, x.in(105), x.out(105), nullptr));
    for (int i = 0; i < x.size; ++i) ASSERT_EQ(x[i], problem.out[i]);

    problem.add_forward();
    x = problem.x;
    Array residual = problem.other;
    dyt::check(dyt_add_forward(&layer, problem.shape, x.in(105), residual.in(105), x.out(105),
                               residual.out(105), nullptr));
    for (int i = 0; i < x.size; ++i) {
      ASSERT_EQ(x[i], problem.out[i]);
      ASSERT_EQ(residual[i], problem.sum[i]);
    }
  }
}

// Address space that costs nothing until it is written, and reads as zeros.
template <class T>
std::shared_ptr<T> reserve(int64_t count) {
  const std::size_t size = count * sizeof(T);
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  return {static_cast<T*>(memory), [size](T* start) { munmap(start, size); }};
}

TEST_P(Layer, TheLastRowIsRightWithAStrideAbove2To31) {
  constexpr int64_t kStride = (int64_t{1} << 31) + 64;
  const auto memory = reserve<float>(kStride + 24);
  float* last = memory.get() + kStride;
  std::fill_n(last, 8, 2.0F);
  const dyt::Input x(memory.get(), kStride);
  dyt::forward(dyt::Layer<>{}, {2, 8}, x, {memory.get() + 8, kStride});
  EXPECT_NEAR(last[15], std::tanh(1.0), 1e-6);

  dyt::Gradients<> gradients;
  dyt::Workspace workspace(8);
  dyt::backward(dyt::Layer<>{}, {2, 8}, x, x, {memory.get() + 16, kStride}, gradients, workspace);
  EXPECT_NEAR(last[23], slope(DYT_TANH, 1), 1e-6);
  EXPECT_NEAR(gradients.alpha, 8 * 4 * slope(DYT_TANH, 1), 1e-5);
}

// Runs the last task alone, so that the test need not touch 8 GiB.
constexpr dyt_executor kLastTaskOnly{[](void*, int64_t count, dyt_task task, void* closure) {
                                       task(count - 1, count, closure);
                                       return 0;
                                     },
                                     nullptr};

TEST(LargeLayer, TheLastRowIsRightPast2To31Elements) {
  constexpr dyt::Shape kShape{(1 << 19) + 3, 4096};
  constexpr int64_t kSize = kShape.rows * kShape.channels;
  const auto x = reserve<dyt::bfloat16>(kSize);
  const auto y = reserve<dyt::bfloat16>(kSize);
  const dyt::Input input(x.get(), 4096);
  const dyt::Layer<> layer{.squash = dyt::Squash::hardtanh};
  x.get()[kSize - 1].bits = encode_half(DYT_BFLOAT16, 1.5);
  dyt::set_backend(dyt::backends().front());
  dyt::forward(layer, kShape, input, {y.get(), 4096}, &kLastTaskOnly);
  EXPECT_EQ(decode_half(DYT_BFLOAT16, y.get()[kSize - 1].bits), 0.75);

  x.get()[kSize - 1].bits = encode_half(DYT_BFLOAT16, 0.5);
  dyt::Gradients<> gradients;
  dyt::Workspace workspace(4096);
  dyt::backward(layer, kShape, input, input, {y.get(), 4096}, gradients, workspace, &kLastTaskOnly);
  EXPECT_EQ(decode_half(DYT_BFLOAT16, y.get()[kSize - 1].bits), 0.25);
  EXPECT_EQ(gradients.alpha, 0.25);
}

TEST_P(Layer, NothingIsReadOrWrittenPastTheEndOfAPage) {
  const int64_t page = sysconf(_SC_PAGESIZE) / 4;
  const auto memory = reserve<float>(6 * page);
  for (const int guard : {1, 3, 5})
    ASSERT_EQ(mprotect(memory.get() + guard * page, 4 * page, PROT_NONE), 0);
  for (const int64_t width : {1, 7, 33}) {
    const auto ending_at = [&](int guard) {
      return std::span(memory.get() + guard * page - width, width);
    };
    const std::span<float> x = ending_at(1);
    const std::span<float> y = ending_at(3);
    std::ranges::fill(x, 2.0F);
    std::ranges::fill(ending_at(5), 3.0F);
    const dyt::Layer<> layer{0.5F, ending_at(5), ending_at(5)};
    dyt::forward(layer, {1, width}, x, y);
    EXPECT_NEAR(y.back(), 3 * std::tanh(1.0) + 3, 1e-5);
    dyt::Gradients<> gradients;
    dyt::Workspace workspace(width);
    dyt::backward(layer, {1, width}, x, x, y, gradients, workspace);
    EXPECT_NEAR(y.back(), 3 * slope(DYT_TANH, 1), 1e-5);
  }
}

// Large, aligned outputs are written past the cache. One input row, repeated, keeps this quick.
TEST_P(Layer, StreamedOutputsEqualOrdinaryOnes) {
  for (const dyt_dtype dtype : kDtypes) {
    Problem one{DYT_HARDTANH, dtype, {1, 2048, 1}};
    const int64_t row_bytes = one.width * bytes(dtype);
    const dyt_shape shape{(16 << 20) / row_bytes, one.width, 1};
    const auto memory = reserve<char>(16 << 20);
    const dyt_output out{memory.get(), one.width, dtype};
    const char* last = memory.get() + (16 << 20) - row_bytes;
    const dyt_layer layer = one.layer();
    one.forward();
    dyt::check(dyt_forward(&layer, shape, one.x.in(), out, &kLastTaskOnly));
    EXPECT_EQ(std::memcmp(last, one.out.data(), row_bytes), 0);

    one.backward();
    const dyt_gradients none{};
    dyt::check(dyt_backward(&layer, shape, one.x.in(), one.other.in(), out, &none,
                            one.workspace.data(), one.workspace.size() * 8, &kLastTaskOnly));
    const int64_t half = row_bytes / 2;  // the last task has the second tile
    EXPECT_EQ(std::memcmp(last + half, one.out.data(one.width / 2), half), 0);
  }
}

// Terms of one sign are the hard case: a plain float sum of these is off by percents.
TEST_P(Layer, GradientsOverMillionsOfTermsHoldToFloat64) {
  for (const dyt::Shape shape : {dyt::Shape{65536, 32, 1}, {2, 1, 1 << 20}}) {
    const int64_t width = shape.channels * shape.inner;
    const std::vector<float> row(width, 1.1F);
    const std::vector<float> weight(shape.channels, 1);
    std::vector<float> dx(shape.rows * width);
    std::vector<float> dweight(shape.channels);
    dyt::Gradients<> gradients{.weight = dweight};
    dyt::Workspace workspace(shape.channels);
    dyt::backward(dyt::Layer<>{0.5F, weight}, shape, {row.data(), 0}, {row.data(), 0}, dx,
                  gradients, workspace);
    const double value = row[0];
    const auto terms = static_cast<double>(dx.size());
    EXPECT_NEAR(gradients.alpha / (terms * value * value * slope(DYT_TANH, value / 2)), 1, 1e-5);
    EXPECT_NEAR(dweight[0] * shape.channels / (terms * value * std::tanh(value / 2)), 1, 1e-5);
  }
}

}  // namespace
