// How a call is cut into blocks. This depends on the shape and the width of an access alone, so
// sums come out the same on every run and every card.
//
// A plane is a matrix of rows by dense columns. With channels last there is one, whose columns are
// the channels. With channels first each channel is a plane, whose columns are its pixels. A task
// is a tile of columns by a chunk of rows of one plane, and is the work of one block. A thread
// keeps its few columns and walks down the rows, so its parameters and sums stay in registers.
// A chunk lies in one example.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "common/integers.hpp"
#include "dyt/base.h"

namespace dyt::cuda {

inline constexpr int kThreads = 128;
inline constexpr int kWideBytes = 16;
inline constexpr std::int64_t kMaxElements = std::int64_t{1} << 40;

// Several waves of blocks on the largest cards. Each backward task also writes partial sums.
inline constexpr std::int64_t kForwardTasks = 4096;
inline constexpr std::int64_t kBackwardTasks = 2048;
// Rows a thread: enough to pay for reading the parameters, and few enough for a float sum.
inline constexpr std::int64_t kMinRows = 4;
inline constexpr std::int64_t kMaxRows = 64;

struct Tiling {
  bool channels_first = false;
  int width = 1;       // columns a thread
  int lanes = 1;       // threads across a tile; the rest of the block is stacked on further rows
  int chunk_rows = 0;  // rows a task
  std::int64_t planes = 0;
  std::int64_t rows = 0;  // of one example
  std::int64_t columns = 0;
  std::int64_t tiles = 0;
  std::int64_t chunks = 0;
  std::int64_t example_chunks = 0;
};

struct Grid {
  unsigned blocks[3];
  unsigned threads[2];
};

// Kernels stride over whatever lies past CUDA's limits.
constexpr Grid grid_of(std::int64_t x, std::int64_t y, std::int64_t z, int lanes) {
  const auto at_most = [](std::int64_t count, std::int64_t limit) {
    return static_cast<unsigned>(std::min(count, limit));
  };
  return {{at_most(x, 0x7fffffff), at_most(y, 65535), at_most(z, 65535)},
          {static_cast<unsigned>(lanes), static_cast<unsigned>(kThreads / lanes)}};
}

constexpr Grid grid_of(const Tiling& tiling) {
  return grid_of(tiling.tiles, tiling.chunks, tiling.planes, tiling.lanes);
}

// The least power of two that covers `count`, but no more than `limit`, which is one too.
constexpr int threads_for(std::int64_t count, int limit) {
  return static_cast<int>(std::bit_ceil<std::uint64_t>(std::min<std::int64_t>(count, limit)));
}

constexpr std::int64_t columns_of(const dyt_shape& shape) {
  return shape.inner > 1 ? shape.inner : shape.channels;
}

constexpr std::int64_t tasks_of(const Tiling& tiling) {
  return tiling.planes * tiling.chunks * tiling.tiles;
}

// `width` divides the columns. An empty shape has no tasks.
constexpr Tiling tile(const dyt_shape& shape, int width, std::int64_t wanted_tasks,
                      std::int64_t examples = 1) {
  if (shape.rows == 0 || shape.channels == 0 || shape.inner == 0) return {};
  Tiling tiling{.channels_first = shape.inner > 1, .width = width};
  tiling.planes = tiling.channels_first ? shape.channels : 1;
  tiling.rows = shape.rows / examples;
  tiling.columns = columns_of(shape);

  // A warp across keeps accesses whole. More go across only if there are no rows for them.
  constexpr int kWarp = 32;
  const int stacked = threads_for(ceil_div(tiling.rows, kMinRows), kThreads / kWarp);
  tiling.lanes = threads_for(tiling.columns / width, kThreads / stacked);
  tiling.tiles = ceil_div(tiling.columns / width, tiling.lanes);

  const std::int64_t depth = kThreads / tiling.lanes;
  const std::int64_t steps = examples * tiling.planes * tiling.tiles * ceil_div(tiling.rows, depth);
  const std::int64_t each = std::min(ceil_div(steps, wanted_tasks * kMinRows) * kMinRows, kMaxRows);
  tiling.chunk_rows = static_cast<int>(depth * each);
  tiling.example_chunks = ceil_div(tiling.rows, tiling.chunk_rows);
  tiling.chunks = examples * tiling.example_chunks;
  return tiling;
}

// How many partial sums backward leaves for each channel. A scalar gets one a task.
constexpr std::int64_t parts_of(const Tiling& tiling) {
  return tiling.channels_first ? tiling.chunks * tiling.tiles : tiling.chunks;
}

// Enough for any dtype and alignment, and never 0.
constexpr std::int64_t workspace_floats(const dyt_shape& shape, std::int64_t examples = 1,
                                        bool per_channel = false) {
  std::int64_t most = 1;
  for (const int width : {1, kWideBytes / 4, kWideBytes / 2}) {
    if (columns_of(shape) % width != 0) break;
    const Tiling tiling = tile(shape, width, kBackwardTasks, examples);
    const std::int64_t vector = parts_of(tiling) * shape.channels;
    most = std::max(most, vector + (per_channel ? vector : tasks_of(tiling)));
  }
  return 2 * most;
}

}  // namespace dyt::cuda
