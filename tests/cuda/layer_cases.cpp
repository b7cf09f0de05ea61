// The kernels against the formula in float64, on the emulator and on a card.
#include "device.hpp"

namespace {

using namespace cases;
using namespace oracle;
using std::int64_t;

constexpr dyt_dtype kGpuDtypes[] = {DYT_FLOAT32, DYT_BFLOAT16, DYT_FLOAT16};

DYT_CASE(EveryKernelMatchesTheFormula) {
  unsigned seed = 0;
  for (dyt_squash which = 0; which < DYT_SQUASH_COUNT; ++which) {
    for (const dyt_dtype dtype : kGpuDtypes) {
      for (const dyt_shape shape : {dyt_shape{9, 24, 1}, {9, 7, 1}, {3, 2, 24}, {3, 2, 7}}) {
        // The layouts share their kernels, so each kernel runs with a shift and without.
        ++seed;
        expect_all({.which = which,
                    .dtype = dtype,
                    .shape = shape,
                    .seed = seed,
                    .has_shift = (shape.inner > 1) == (dtype == DYT_BFLOAT16)});
        expect_all({.which = which,
                    .dtype = dtype,
                    .shape = shape,
                    .seed = seed,
                    .has_shift = true,
                    .forms = kEveryForm,
                    .examples = 3});
      }
    }
  }
}

DYT_CASE(EveryMixOfFormsMatchesTheFormula) {
  const Emulating small_grid({.max_blocks = 2});
  for (int forms = 0; forms <= kEveryForm; ++forms) {
    for (const dyt_shape shape : {dyt_shape{57, 40, 1}, {3, 35, 1}, {6, 2, 9}, {0, 4, 1}}) {
      expect_all({.which = DYT_TANH,
                  .dtype = forms % 3,
                  .shape = shape,
                  .has_shift = forms % 5 != 1,
                  .forms = forms,
                  .examples = 3});
    }
  }
  expect_all({.which = DYT_ERF,
              .dtype = DYT_FLOAT32,
              .shape = {70, 2, 264},
              .forms = kEveryForm,
              .examples = 2});
}

DYT_CASE(RandomProblemsMatchTheFormula) {
  std::mt19937 random(11);
  const auto below = [&](int64_t limit) { return static_cast<int>(random() % limit); };
  for (unsigned seed = 0; seed < 60; ++seed) {
    const dyt_dtype dtype = below(3);
    // Half of the problems suit wide accesses, unless something is misaligned.
    const int64_t unit = seed % 2 == 0 ? 8 : 1;
    const int64_t columns = unit * (1 + below(unit == 1 ? 40 : 10));
    const dyt_shape shape = below(3) > 0 ? dyt_shape{below(40), columns, 1}
                                         : dyt_shape{below(20), 1 + below(3), columns};
    const dyt_dtype mixed = dtype == DYT_FLOAT32 ? 1 + below(2) : DYT_FLOAT32;
    expect_all(
        {below(DYT_SQUASH_COUNT), dtype, shape, unit * below(3), below(2) == 0 ? dtype : mixed,
         below(3) > 0, below(3) > 0, below(4) > 0 ? 2.0 : 100.0, seed, seed % 3 == 0},
        below(4) > 0 ? kNone : below(kAll + 1));
  }
}

DYT_CASE(AnyTensorMayStartOneElementIntoItsBuffer) {
  for (const int misaligned : {kX, kOther, kOut, kSum, kParameters}) {
    expect_all({DYT_TANH, DYT_BFLOAT16, {5, 16, 1}}, misaligned);
  }
  for (const int64_t width : {1, 7, 33}) expect_all({DYT_TANH, DYT_FLOAT32, {3, width, 1}}, kAll);
  expect_all({DYT_TANH, DYT_FLOAT16, {3, 16, 1}, 4});  // and so may every other row
}

DYT_CASE(SeveralTilesAndChunksMatchTheFormula) {
  const Emulating small_grid({.max_blocks = 2});
  for (const dyt_shape shape : {dyt_shape{37, 520, 1}, {37, 67, 1}, {35, 3, 520}, {2, 3, 300}}) {
    expect_all({DYT_ERF, DYT_BFLOAT16, shape, 0, DYT_FLOAT32});
  }
}

DYT_CASE(EveryRowIsRightAround65536Rows) {
  for (const int64_t rows : {65535, 65536}) {
    Problem problem{DYT_HARDTANH, DYT_BFLOAT16, {rows, 8, 1}, 0, DYT_FLOAT32};
    OnDevice device{problem};
    device.forward();
    problem.expect_forward(problem.x);
    device.backward();
    problem.expect_backward();
  }
}

DYT_CASE(AnEmptyInputGivesZeroGradients) {
  for (const dyt_shape shape : {dyt::Shape{0, 252, 1}, {3, 4, 0}, {3, 0, 1}}) {
    expect_all({DYT_ERF, DYT_FLOAT32, shape});
  }
}

DYT_CASE(InPlaceGivesTheFormula) {
  for (const int64_t width : {40, 41}) {
    Problem problem{DYT_TANH, DYT_BFLOAT16, {21, width, 1}};
    Problem spent = problem;
    OnDevice device{spent};
    const dyt_layer layer = device.layer();
    dyt::check(dyt_cuda_add_forward(&layer, spent.shape, device.x.in(width), device.other.in(width),
                                    device.x.out(width), device.other.out(width), {}));
    device.finish();
    for (int64_t i = 0; i < problem.span; ++i) {
      problem.out.set(i, spent.x[i]);
      problem.sum.set(i, spent.other[i]);
    }
    problem.expect_sum();
  }
}

DYT_CASE(BitsDoNotDependOnWhatTheWorkspaceHeld) {
  for (const dyt_shape shape : {dyt_shape{70, 136, 1}, {20, 3, 136}}) {
    Problem problem{DYT_ERF, DYT_FLOAT32, shape};
    OnDevice device{problem};
    const auto results = [&](int workspace_byte) {
      device.backward(workspace_byte);
      return std::vector{problem.out, problem.dalpha, problem.dshift, problem.dweight,
                         problem.dbias};
    };
    require(results(0xff) == results(0x41), "two runs differ");
  }
}

// The squash itself, or its slope: alpha is 1, and there is no weight or bias.
Array bare(dyt_squash which, const Array& x, bool slopes = false) {
  Problem problem{which, x.dtype, {1, x.size, 1}, 0, x.dtype, false, false};
  problem.x = x;
  problem.other = Array(x.dtype, x.size, 1);
  problem.alpha.set(0, 1);
  problem.shift.set(0, -0.0);
  OnDevice device{problem};
  slopes ? device.backward() : device.forward();
  return problem.out;
}

DYT_CASE(SpecialValuesAreRightInWideAndNarrowAccesses) {
  constexpr double kSizes[] = {0, 1e-40, 1e-8, 50, 400, 1e30, HUGE_VAL, NAN};
  for (const dyt_dtype dtype : kGpuDtypes) {
    for (dyt_squash which = 0; which < DYT_SQUASH_COUNT; ++which) {
      for (const int count : {16, 17}) {
        Array x(dtype, count);
        for (int i = 0; i < 16; ++i) x.set(i, i < 8 ? kSizes[i] : -kSizes[i - 8]);
        const Array y = bare(which, x);
        for (int i = 0; i < count; ++i) {
          const double exact = Array(dtype, 1, squash(which, x[i]))[0];
          const bool settled = std::isnan(exact) || exact == 0 || std::abs(exact) == 1;
          require_near(y[i], exact, settled ? 0 : 4 * step(dtype, exact), dyt_squash_name(which),
                       i);
          require(std::isnan(exact) || std::signbit(y[i]) == std::signbit(exact), "a sign is lost");
        }
      }
    }
  }
}

DYT_CASE(FloatsAreWithinTheBoundAndNeverAboveOne) {
  constexpr int kCount = 1 << 15;
  std::mt19937 random(3);
  std::uniform_real_distribution<double> exponent(-12, 5);
  Array x(DYT_FLOAT32, kCount);
  for (int i = 0; i < kCount; ++i) x.set(i, (i % 2 == 0 ? 1 : -1) * std::exp2(exponent(random)));
  for (dyt_squash which = 0; which < DYT_SQUASH_COUNT; ++which) {
    const Array y = bare(which, x);
    const Array dx = bare(which, x, true);
    for (int i = 0; i < kCount; ++i) {
      const double exact = squash(which, x[i]);
      require_near(y[i], exact, kFloatBound[which] * std::abs(exact), dyt_squash_name(which), i);
      const bool saturated = std::abs(y[i]) == 1;
      require_near(dx[i], saturated ? 0 : slope(which, x[i]), saturated ? 0 : 1e-6, "slope", i);
      require(std::abs(y[i]) <= 1 && dx[i] >= 0, "a value is above 1, or a slope below 0");
    }
  }
}

// Terms of one sign are the hard case for a float sum. The rows are one row, at a stride of 0.
DYT_CASE(GradientsOverMillionsOfTermsHoldToFloat64) {
  for (const dyt::Shape shape : {dyt::Shape{65536, 32, 1}, {4, 1, 1 << 19}}) {
    const Emulating small_grid({.max_blocks = 2});
    const int64_t width = shape.channels * shape.inner;
    Array row(DYT_BFLOAT16, width, 1.1);
    Array alpha(DYT_FLOAT32, 1, 0.5);
    Array weight(DYT_FLOAT32, shape.channels, 1);
    Array dalpha = alpha;
    Array dweight = weight;
    const Mirror x(row);
    const Mirror alpha_there(alpha);
    const Mirror weight_there(weight);
    Mirror dalpha_there(dalpha);
    Mirror dweight_there(dweight);
    const Memory dx(shape.rows * width * sizeof(dyt::bfloat16));
    const std::size_t size = dyt::cuda_workspace_size(shape);
    const Memory workspace(size);
    const dyt::Input rows(static_cast<dyt::bfloat16*>(x.data()), 0);
    dyt::backward(dyt::CudaLayer<>{alpha_there.floats().data(), weight_there.floats()}, shape, rows,
                  rows, {dx.at<dyt::bfloat16>(), width},
                  dyt::CudaGradients<>{dalpha_there.floats().data(), dweight_there.floats()},
                  {workspace.at(), size}, {});
    dalpha_there.download();
    dweight_there.download();
    const double value = row[0];
    const auto terms = static_cast<double>(shape.rows * width);
    require_near(dalpha[0] / (terms * value * value * slope(DYT_TANH, value / 2)), 1, 1e-5,
                 "dalpha");
    require_near(
        dweight[0] * static_cast<double>(shape.channels) / (terms * value * std::tanh(value / 2)),
        1, 1e-5, "dweight");
  }
}

// Makes a small problem the last rows of a tensor of zeros, which add nothing to a gradient.
void expect_last_rows(const dyt_shape& last, int64_t rows, int64_t stride) {
  const Emulating quick({.last_row_of_blocks = true});
  using dyt::bfloat16;
  Problem tail{DYT_TANH, DYT_BFLOAT16, last, 0, DYT_FLOAT32, true, false};
  const OnDevice small{tail};
  const int64_t start = (rows - last.rows) * stride;
  const std::size_t size = (start + tail.span) * sizeof(bfloat16);
  const std::size_t tail_size = tail.span * sizeof(bfloat16);
  const auto ending_with = [&](Array& values) {
    Memory memory(size);
    ok(cudaMemset(memory.at(), 0, size));
    ok(cudaMemcpy(memory.at<bfloat16>(start), values.data(), tail_size, cudaMemcpyHostToDevice));
    return memory;
  };
  const Memory x = ending_with(tail.x);
  const Memory dy = ending_with(tail.other);
  const Memory out = ending_with(tail.out);
  const auto fetch = [&](Array& to, const void* from, std::size_t bytes) {
    ok(cudaMemcpy(to.data(), from, bytes, cudaMemcpyDeviceToHost));
  };

  const dyt::Shape shape{rows, last.channels, last.inner};
  const dyt::CudaLayer<> layer{small.alpha.floats().data(), small.weight.floats()};
  dyt::forward(layer, shape, {x.at<bfloat16>(), stride}, {out.at<bfloat16>(), stride}, {});
  fetch(tail.out, out.at<bfloat16>(start), tail_size);
  tail.expect_forward(tail.x);

  const std::size_t needed = dyt::cuda_workspace_size(shape);
  const Memory workspace(needed);
  ok(cudaMemset(workspace.at(), 0, needed));
  dyt::backward(layer, shape, {x.at<bfloat16>(), stride}, {dy.at<bfloat16>(), stride},
                {out.at<bfloat16>(), stride},
                dyt::CudaGradients<>{small.dalpha.floats().data(), small.dweight.floats()},
                {workspace.at(), needed}, {});
  fetch(tail.out, out.at<bfloat16>(start), tail_size);
  fetch(tail.dalpha, small.dalpha.data(), sizeof(float));
  fetch(tail.dweight, small.dweight.data(), last.channels * sizeof(float));
  tail.expect_backward();
}

DYT_CASE(HugeStridesAbove2To31ReachTheLastRow) {
  for (const int64_t width : {8, 7}) expect_last_rows({1, width, 1}, 2, (int64_t{1} << 31) + 64);
}

// Here each thread also has as many rows as it ever gets.
DYT_CASE(HugeTensorsPast2To31ElementsReachTheLastRows) {
  expect_last_rows({250, 256, 1}, (1 << 23) + 250, 256);
  expect_last_rows({250, 2, 129}, (1 << 23) + 250, 258);
}

#ifndef DYT_EMULATED
// The emulator takes too long over these. It turns the same stride loops with a smaller grid.
DYT_CASE(HugeGridsStridePastCudasLimits) {
  expect_all({DYT_TANH, DYT_BFLOAT16, {2, 70000, 8}});
  expect_last_rows({600, 33, 1}, (1 << 24) + 300, 33);
}

DYT_CASE(HugeModelShapesMatchTheFormula) {
  expect_all({DYT_TANH, DYT_BFLOAT16, {1024, 4096, 1}});
  expect_all(
      {.which = DYT_TANH, .dtype = DYT_BFLOAT16, .shape = {1024, 768, 1}, .has_shift = true});
  expect_all({DYT_TANH, DYT_FLOAT16, {8, 96, 3136}, 0, DYT_FLOAT32});
}
#endif

}  // namespace
