// How a call is cut into tasks: chunks of rows by tiles of channels. A chunk lies in one example.
// The cut depends on the shape alone, so sums come out the same on any number of threads.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "common/integers.hpp"
#include "dyt/base.h"

namespace dyt::cpu {

// The most channels in a tile, whose parameters and sums stay on the stack. Long runs suit the
// memory, but backward has three such arrays to keep in the L1 cache.
inline constexpr std::int64_t kForwardTile = 4096;
inline constexpr std::int64_t kTile = 1024;
// Fewer elements are not worth waking a thread for.
inline constexpr std::int64_t kGrain = 16384;
inline constexpr std::int64_t kMaxTasks = 64;

struct Range {
  std::int64_t begin;
  std::int64_t end;
  [[nodiscard]] std::int64_t size() const { return end - begin; }
};

class Partition {
 public:
  // The shape is not empty. A task has about `grain` elements or more.
  Partition(const dyt_shape& shape, std::int64_t examples, std::int64_t grain, std::int64_t tile)
      : shape_(shape), example_rows_(divided(shape.rows, examples)), tile_(tile) {
    const std::int64_t elements = shape.rows * shape.channels * shape.inner;
    // A power of two divides evenly among the usual numbers of threads.
    const auto wanted = static_cast<std::int64_t>(
        std::bit_floor<std::uint64_t>(std::clamp<std::int64_t>(elements / grain, 1, kMaxTasks)));
    tiles_ = ceil_div(shape.channels, tile);
    // A few large images have too few rows to share out, or to share out evenly.
    if (shape.inner > 1)
      tiles_ = std::max(tiles_, std::min(divided(wanted, examples), shape.channels));
    example_chunks_ =
        std::clamp<std::int64_t>(divided(wanted, tiles_ * examples), 1, example_rows_);
    chunks_ = examples * example_chunks_;
    parallel_ = wanted > 1;
  }

  [[nodiscard]] bool parallel() const { return parallel_; }
  [[nodiscard]] std::int64_t tasks() const { return chunks_ * tiles_; }
  [[nodiscard]] std::int64_t chunks() const { return chunks_; }
  [[nodiscard]] std::int64_t tiles() const { return tiles_; }
  [[nodiscard]] std::int64_t chunk_of(std::int64_t task) const { return divided(task, tiles_); }
  [[nodiscard]] std::int64_t example_of(std::int64_t task) const {
    return divided(chunk_of(task), example_chunks_);
  }

  [[nodiscard]] Range rows(std::int64_t task) const {
    const std::int64_t example = example_of(task);
    const std::int64_t first = example * example_rows_;
    const std::int64_t chunk = chunk_of(task) - example * example_chunks_;
    const Range within = share(example_rows_, example_chunks_, chunk);
    return {first + within.begin, first + within.end};
  }
  [[nodiscard]] Range channels(std::int64_t task) const {
    const std::int64_t tile = task - chunk_of(task) * tiles_;
    if (shape_.inner > 1) return share(shape_.channels, tiles_, tile);
    return {tile * tile_, std::min(shape_.channels, (tile + 1) * tile_)};
  }

  // Bounds over every shape with these channels and examples.
  static std::int64_t max_chunks(std::int64_t channels, std::int64_t examples, std::int64_t tile) {
    return std::max(examples, kMaxTasks / std::max<std::int64_t>(1, ceil_div(channels, tile)));
  }
  static std::int64_t max_tasks(std::int64_t channels, std::int64_t examples, std::int64_t tile) {
    return std::max(kMaxTasks, examples * ceil_div(channels, tile));
  }

 private:
  // A small call has one of everything, and a dozen divisions would be a fifth of its time.
  static std::int64_t divided(std::int64_t a, std::int64_t b) { return b > 1 ? a / b : a; }

  static Range share(std::int64_t total, std::int64_t parts, std::int64_t part) {
    const std::int64_t size = divided(total, parts);
    const std::int64_t extra = total - size * parts;
    return {part * size + std::min(part, extra), (part + 1) * size + std::min(part + 1, extra)};
  }

  dyt_shape shape_;
  std::int64_t example_rows_;
  std::int64_t tile_;
  std::int64_t tiles_;
  std::int64_t example_chunks_;
  std::int64_t chunks_;
  bool parallel_;
};

}  // namespace dyt::cpu
