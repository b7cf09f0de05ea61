// Whatever the C ABI is given, it returns an error and writes nothing, or gives the right answer.
#include <functional>
#include <limits>

#include "oracle.hpp"
#include "problem.hpp"

namespace {

using namespace oracle;
using std::int64_t;

// Every argument of the three calls, open to change.
struct Call {
  Problem problem{DYT_TANH, DYT_FLOAT32, {3, 5, 1}};
  dyt_layer layer = problem.layer();
  dyt_shape shape = problem.shape;
  dyt_tensor x = problem.x.in(problem.stride);
  dyt_tensor other = problem.other.in(problem.stride);
  dyt_output out = problem.out.out(problem.stride);
  dyt_output sum = problem.sum.out(problem.stride);
  dyt_gradients gradients = problem.gradients();
  void* workspace = problem.cpu_workspace().data();
  std::size_t workspace_size = problem.workspace.size() * 8;

  dyt_status forward() { return dyt_forward(&layer, shape, x, out, nullptr); }
  dyt_status add_forward() { return dyt_add_forward(&layer, shape, x, other, out, sum, nullptr); }
  dyt_status backward() {
    return dyt_backward(&layer, shape, x, other, out, &gradients, workspace, workspace_size,
                        nullptr);
  }
};

void expect_error(dyt_status (Call::*run)(), const std::function<void(Call&)>& spoil,
                  const char* words) {
  Call call;
  const Array before = call.problem.out;
  spoil(call);
  EXPECT_EQ((call.*run)(), DYT_ERROR_ARGUMENT) << words;
  EXPECT_NE(std::string(dyt_last_error()).find(words), std::string::npos) << dyt_last_error();
  EXPECT_TRUE(call.problem.out == before);
}

TEST(Arguments, EachFaultIsNamed) {
  // clang-format off
  for (const auto run : {&Call::forward, &Call::add_forward, &Call::backward}) {
    expect_error(run, [](Call& c) { c.x.data = nullptr; }, "x is NULL");
    expect_error(run, [](Call& c) { c.layer.alpha.data = nullptr; }, "alpha is NULL");
    expect_error(run, [](Call& c) { c.layer.squash = 9; }, "squash must be");
    expect_error(run, [](Call& c) { c.layer.shift = {c.workspace, DYT_FLOAT64}; }, "shift is float64");
    expect_error(run, [](Call& c) { c.layer.weight = {c.workspace, DYT_FLOAT64}; }, "weight is float64");
    expect_error(run, [](Call& c) { c.out = {c.workspace, 5, DYT_FLOAT64}; }, "is float64, but x is float32");
    expect_error(run, [](Call& c) { c.shape.rows = -1; }, "negative size");
    expect_error(run, [](Call& c) { c.shape.inner = 0; }, "inner is 0");
    expect_error(run, [](Call& c) { c.shape.inner = int64_t{1} << 62; }, "2^60");
    expect_error(run, [](Call& c) { c.x.row_stride = -5; }, "negative row stride");
    expect_error(run, [](Call& c) { c.out.row_stride = 4; }, "overlap");
    expect_error(run, [](Call& c) { c.x.data = c.problem.out.data(-1); }, "overlaps x");
    expect_error(run, [](Call& c) { c.layer.bias.data = c.out.data; }, "overlaps bias");
    expect_error(run, [](Call& c) { c.out.data = static_cast<char*>(c.out.data) + 1; }, "aligned");
  }
  expect_error(&Call::add_forward, [](Call& c) { c.sum = c.out; }, "y overlaps sum");
  expect_error(&Call::backward, [](Call& c) { c.other.data = c.out.data; }, "dx overlaps dy");
  expect_error(&Call::backward, [](Call& c) { c.out.dtype = DYT_BFLOAT16; }, "dx is bfloat16, but x is float32");
  expect_error(&Call::backward, [](Call& c) { --c.workspace_size; }, "workspace needs");
  expect_error(&Call::backward, [](Call& c) { c.workspace = nullptr; }, "workspace is NULL");
  expect_error(&Call::backward, [](Call& c) { c.layer.bias = {}; }, "lacks that parameter");
  expect_error(&Call::backward, [](Call& c) { c.gradients.bias = c.gradients.weight; }, "overlaps");
  // clang-format on
}

TEST(Arguments, NullStructuresAreErrors) {
  Call c;
  const dyt_executor hollow{};
  EXPECT_EQ(dyt_forward(nullptr, c.shape, c.x, c.out, nullptr), DYT_ERROR_ARGUMENT);
  EXPECT_EQ(dyt_forward(&c.layer, c.shape, c.x, c.out, &hollow), DYT_ERROR_ARGUMENT);
  EXPECT_EQ(dyt_backward(&c.layer, c.shape, c.x, c.other, c.out, nullptr, c.workspace,
                         c.workspace_size, nullptr),
            DYT_ERROR_ARGUMENT);
  EXPECT_EQ(dyt_set_backend(nullptr), DYT_ERROR_ARGUMENT);
  EXPECT_EQ(dyt_set_backend("abacus"), DYT_ERROR_ARGUMENT);
  EXPECT_EQ(dyt_pool_create(1, nullptr), DYT_ERROR_ARGUMENT);
}

TEST(Arguments, TheCppApiChecksSizes) {
  std::vector<float> six(6);
  std::vector<float> two(2);
  EXPECT_THROW(dyt::forward(dyt::Layer<>{}, {2, 4}, six, six), std::invalid_argument);
  EXPECT_THROW(dyt::forward(dyt::Layer<>{0.5F, two}, {2, 3}, six, six), std::invalid_argument);
}

TEST(Arguments, TheWorkspaceIsSmallAndKnowsNothingOfRows) {
  EXPECT_LT(dyt_backward_workspace_size(4096), 1100000);
  EXPECT_EQ(dyt_backward_workspace_size(-1), 0);
}

// The fuzzer lays tensors anywhere in one arena, so they overlap in every way. Memory is the one
// thing that a callee cannot check, so a size is either small or too large for any machine.
class Fuzzer {
 public:
  static constexpr int64_t kArena = 1024;
  std::vector<float> arena = std::vector<float>(kArena);

  explicit Fuzzer(unsigned seed) : random_(seed) {
    for (float& value : arena) value = static_cast<float>(below(64)) / 16 - 2;
  }

  int64_t below(int64_t limit) { return static_cast<int64_t>(random_() % limit); }
  bool rarely() { return below(40) == 0; }

  int64_t size(int64_t limit) {
    constexpr int64_t kMax = std::numeric_limits<int64_t>::max();
    constexpr int64_t kWild[] = {-1, -kMax - 1, kMax, int64_t{1} << 62, (int64_t{1} << 61) + 1};
    return rarely() ? kWild[below(5)] : below(limit);
  }
  float* pointer() {
    return rarely() ? nullptr : &arena[below(2) == 0 ? below(800) : below(8) * 100];
  }
  dyt_dtype dtype() { return rarely() ? static_cast<dyt_dtype>(below(2) * 9 - 1) : DYT_FLOAT32; }
  dyt_output rows() { return {pointer(), below(2) == 0 ? 16 : size(30), dtype()}; }
  dyt_tensor input() {
    const dyt_output made = rows();
    return {made.data, made.row_stride, made.dtype};
  }

  // Where element i of a row lies in the arena.
  template <class Tensor>
  int64_t index(const Tensor& tensor, int64_t row, int64_t i) const {
    return at(tensor.data) + row * tensor.row_stride + i;
  }
  int64_t at(const void* data) const { return static_cast<const float*>(data) - arena.data(); }

 private:
  std::mt19937 random_;
};

TEST(Fuzz, AnyArgumentsGiveAnErrorOrTheRightAnswer) {
  int accepted[3] = {};
  std::vector<double> workspace(dyt_backward_workspace_size(5) / 8);
  for (unsigned seed = 0; seed < 6000; ++seed) {
    Fuzzer f(seed);
    const dyt_shape shape{f.size(5), f.size(6), f.size(4)};
    const dyt_layer layer{
        f.rarely() ? 99 : DYT_ISRU, {f.pointer(), f.dtype()}, {f.pointer(), f.dtype()}, {}, {}};
    const dyt_tensor x = f.input();
    const dyt_tensor other = f.input();
    const dyt_output out = f.rows();
    const dyt_output sum = f.rows();
    const dyt_gradients gradients{f.pointer(), nullptr, nullptr, nullptr};
    const std::vector<float> before = f.arena;
    const unsigned kind = seed % 3;
    const dyt_status status = kind == 0 ? dyt_forward(&layer, shape, x, out, nullptr)
                              : kind == 1
                                  ? dyt_add_forward(&layer, shape, x, other, out, sum, nullptr)
                                  : dyt_backward(&layer, shape, x, other, out, &gradients,
                                                 workspace.data(), workspace.size() * 8, nullptr);

    std::vector<double> expected(before.begin(), before.end());
    ASSERT_TRUE(status == DYT_OK || status == DYT_ERROR_ARGUMENT) << seed;
    if (status == DYT_OK) {
      const double alpha = before[f.at(layer.alpha.data)];
      const int64_t width = shape.channels * shape.inner;
      double dalpha = 0;
      accepted[kind] += shape.rows > 0 && width > 0 ? 1 : 0;
      for (int64_t row = 0; width > 0 && row < shape.rows; ++row) {
        for (int64_t i = 0; i < width; ++i) {
          const double w =
              layer.weight.data ? before[f.at(layer.weight.data) + i / shape.inner] : 1;
          double input = before[f.index(x, row, i)];
          if (kind == 1) input += before[f.index(other, row, i)];
          if (kind == 1 && sum.data != nullptr) expected[f.index(sum, row, i)] = input;
          const double du =
              kind == 2 ? before[f.index(other, row, i)] * w * slope(DYT_ISRU, alpha * input) : 0;
          expected[f.index(out, row, i)] =
              kind == 2 ? alpha * du : w * squash(DYT_ISRU, alpha * input);
          dalpha += du * input;
        }
      }
      if (kind == 2 && gradients.alpha != nullptr) expected[f.at(gradients.alpha)] = dalpha;
    }
    const auto close = [](float actual, double right) { return std::abs(actual - right) < 2e-5; };
    ASSERT_TRUE(std::ranges::equal(f.arena, expected, close)) << "seed " << seed;
  }
  for (const int count : accepted) EXPECT_GT(count, 100);
}

}  // namespace
