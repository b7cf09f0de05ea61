// The parts of the CUDA back end that run on the host: launch geometry, and refusals.
#include "cuda/geometry.hpp"
#include "oracle.hpp"

namespace {

using namespace dyt::cuda;
using std::int64_t;

// The limits are CUDA's. The tasks must reach the last row and column, and none may be empty.
void expect_sound(const dyt_shape& shape, int width) {
  SCOPED_TRACE(testing::Message() << shape.rows << "x" << shape.channels << "x" << shape.inner
                                  << " by " << width);
  for (const int64_t wanted : {kForwardTasks, kBackwardTasks}) {
    const Tiling tiling = tile(shape, width, wanted);
    const auto [blocks, threads] = grid_of(tiling);
    EXPECT_TRUE(blocks[0] >= 1 && blocks[0] <= 0x7fffffff);
    EXPECT_TRUE(blocks[1] >= 1 && blocks[1] <= 65535 && blocks[2] >= 1 && blocks[2] <= 65535);
    EXPECT_EQ(threads[0] * threads[1], kThreads);
    EXPECT_EQ(tiling.planes * tiling.columns, shape.channels * shape.inner);

    const int64_t across = int64_t{threads[0]} * width;
    EXPECT_GE(tiling.tiles * across, tiling.columns);
    EXPECT_LT((tiling.tiles - 1) * across, tiling.columns);
    EXPECT_GE(tiling.chunks * tiling.chunk_rows, shape.rows);
    EXPECT_LT((tiling.chunks - 1) * tiling.chunk_rows, shape.rows);
    EXPECT_LE(tiling.chunk_rows, 64 * threads[1]) << "a thread's float sum is too long";
  }
  const Tiling tiling = tile(shape, width, kBackwardTasks);
  const int64_t tasks = tiling.planes * tiling.chunks * tiling.tiles;
  const int64_t per_channel = shape.inner > 1 ? tasks : tiling.chunks * shape.channels;
  EXPECT_GE(dyt_cuda_workspace_size(shape), 2 * (tasks + per_channel) * sizeof(float));
}

TEST(Geometry, AnEmptyShapeHasNoTasksButAWorkspace) {
  for (const dyt_shape shape : {dyt_shape{0, 2520, 1}, {INT64_MAX, 0, 1}, {3, 4, 0}}) {
    EXPECT_EQ(tasks_of(tile(shape, 1, kBackwardTasks)), 0);
    EXPECT_EQ(dyt_cuda_workspace_size(shape), 8);
  }
}

TEST(Geometry, HoldsPast65535RowsAndPast2To31Elements) {
  constexpr int64_t k31 = int64_t{1} << 31;
  for (const dyt_shape shape : {dyt_shape{65535, 8, 1},
                                {65536, 8, 1},
                                {2, 70000, 8},
                                {(1 << 19) + 3, 4096, 1},
                                {k31 + 1, 8, 1},
                                {1, k31 + 8, 1},
                                {3, 1, k31 + 8},
                                {1, kMaxElements, 1},
                                {kMaxElements / 8, 8, 1}}) {
    for (const int width : {1, 4, 8}) expect_sound(shape, width);
  }
}

TEST(Geometry, HoldsForRandomShapes) {
  std::mt19937_64 random(5);
  const auto size = [&](int bits) {
    const auto range = std::uint64_t{1} << random() % bits;
    return static_cast<int64_t>(1 + random() % range);
  };
  for (int i = 0; i < 3000; ++i) {
    const int width = i % 3 == 0 ? 1 : 4 * (i % 3);
    expect_sound(i % 2 == 0 ? dyt_shape{size(24), width * size(14), 1}
                            : dyt_shape{size(12), size(12), width * size(14)},
                 width);
  }
}

TEST(Geometry, ALargeLayerFillsACardAndNeedsLittleWorkspace) {
  const dyt_shape shape{8192, 4096, 1};
  EXPECT_GE(tasks_of(tile(shape, 8, kBackwardTasks)), 132 * 8);
  EXPECT_LE(dyt_cuda_workspace_size(shape), sizeof(dyt::bfloat16) * 8192 * 4096 / 15);
}

// No machine has this device, so these hold with or without CUDA, a driver or a card.
constexpr dyt::CudaStream kNowhere{1000, nullptr};

TEST(Cuda, AMissingDeviceIsAnErrorThatNamesTheCause) {
  const float alpha = 1;
  std::vector<float> x(8, 3);
  const dyt_layer layer{DYT_TANH, {&alpha, DYT_FLOAT32}, {}, {}, {}};
  EXPECT_EQ(dyt_cuda_forward(&layer, {1, 8, 1}, {x.data(), 8, DYT_FLOAT32},
                             {x.data(), 8, DYT_FLOAT32}, kNowhere),
            DYT_ERROR_DEVICE);
  const char* cause = dyt_cuda_architectures() != nullptr ? "device 1000: " : "built without CUDA";
  EXPECT_NE(std::string(dyt_last_error()).find(cause), std::string::npos) << dyt_last_error();
  std::vector<float> y(8);
  EXPECT_THROW(dyt::add_forward(dyt::CudaLayer<>{&alpha}, {1, 8}, x, x, y, x, kNowhere),
               std::runtime_error);
}

template <class Call>
void expect_refused(const char* words, const Call& call) {
  EXPECT_THROW(call(), std::invalid_argument);
  EXPECT_NE(std::string(dyt_last_error()).find(words), std::string::npos) << dyt_last_error();
}

TEST(Cuda, BadArgumentsAreNamedBeforeTheDeviceIsReached) {
  static const float alpha = 1;
  const dyt::CudaLayer<> layer{&alpha};
  std::vector<float> x(8);
  std::vector<float> y(8);
  std::vector<double> wide(8);
  expect_refused("alpha is NULL", [&] {
    dyt::forward(dyt::CudaLayer<>{}, {1, 8}, x, x, kNowhere);
  });
  expect_refused("device must be", [&] { dyt::forward(layer, {1, 8}, x, x, {-1, nullptr}); });
  expect_refused("workspace needs", [&] {
    dyt::backward(layer, {1, 8}, x, x, y, {}, {}, kNowhere);
  });
  expect_refused("CUDA takes float32", [&] {
    const double one = 1;
    const dyt_layer doubles{DYT_TANH, {&one, DYT_FLOAT64}, {}, {}, {}};
    dyt::check(dyt_cuda_forward(&doubles, {1, 8, 1}, {wide.data(), 8, DYT_FLOAT64},
                                {wide.data(), 8, DYT_FLOAT64}, kNowhere));
  });
  expect_refused("at most 2^40", [&] {
    dyt::backward(layer, {kMaxElements, 8}, {x.data(), 0}, {x.data(), 0}, {y.data(), 8}, {}, {},
                  kNowhere);
  });
  EXPECT_EQ(dyt_cuda_workspace_size({kMaxElements, 8, 1}), 0);
  EXPECT_EQ(dyt_cuda_workspace_size({-1, 8, 1}), 0);
}

}  // namespace
