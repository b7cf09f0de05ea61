#include "cpu/driver.hpp"

#include <algorithm>
#include <cstdint>

#include "common/element.hpp"
#include "common/parallel.hpp"
#include "cpu/kernels.hpp"
#include "cpu/mixed.hpp"
#include "cpu/partition.hpp"

namespace dyt::cpu {
namespace {

using detail::advance;
using detail::element_size;
using std::int64_t;

// Sums run in float for at most this many rows, or columns of an image, and then move to double.
constexpr int64_t kSumRows = 64;
constexpr int64_t kSumColumns = 4096;
constexpr int64_t kPrefetchBytes = 4096;
constexpr int64_t kFarStride = int64_t{1} << 40;  // keeps the distance from overflowing

bool is_empty(const dyt_shape& shape) {
  return shape.rows == 0 || shape.channels == 0 || shape.inner == 0;
}

// Where rows have gaps between them, what comes next is the same column of a later row.
int64_t prefetch_distance(int64_t columns, int64_t stride, int64_t size) {
  if (stride == columns || stride > kFarStride) return kPrefetchBytes;
  return ceil_div(kPrefetchBytes, columns * size) * stride * size;
}

template <class Real>
class Driver {
 public:
  explicit Driver(const Call& call)
      : call_(call),
        image_(call.shape.inner > 1),
        mixed_(is_mixed(call)),
        kernels_(active_kernels()),
        operations_(kernels_.operations[call.layer.squash][mixed_ ? DYT_FLOAT32 : call.x.dtype]
                                       [image_ ? kAlongRows : kAlongColumns]
                                       [call.layer.shift.data != nullptr ? 1 : 0]),
        alpha_(detail::read_element(call.layer.alpha.data, call.layer.alpha.dtype)),
        shift_(call.layer.shift.data == nullptr
                   ? -0.0
                   : detail::read_element(call.layer.shift.data, call.layer.shift.dtype)) {}

  void forward() const {
    const Partition cut(call_.shape, kGrain, kForwardTile);
    const bool drops_sum = call_.other.data != nullptr && call_.sum.data == nullptr;
    run(cut, [&](int64_t task) {
      const Range channels = cut.channels(task);
      Tile<kForwardTile> weight;
      Tile<kForwardTile> bias;
      Block block = start_block(channels, weight.values);
      if (mixed_ || drops_sum) block.stream = false;
      block.bias =
          stage(call_.layer.bias, channels, -0.0, bias.values);  // adding -0 keeps every sign
      for_each_block(block, cut.rows(task), channels, call_.shape.inner, [&](Block& placed) {
        if (mixed_) return MixedForward(call_, kernels_, operations_.forward)(placed);
        if (call_.other.data == nullptr) return operations_.forward(placed);
        // A sum that nobody wants rests where y is about to overwrite it.
        if (drops_sum) placed.sum = placed.out;
        operations_.add_forward(placed);
      });
    });
  }

  // The workspace holds {dalpha, dshift} for each task, then {dweight, dbias} for each chunk.
  void backward(const dyt_gradients& gradients, double* workspace) const {
    const int64_t width = call_.shape.channels;
    if (is_empty(call_.shape)) return write_gradients(gradients, workspace, 0, 0);
    // Each task clears and adds up its own sums, so it needs more work to pay for that.
    const Partition cut(call_.shape, 2 * kGrain, kTile);
    run(cut, [&](int64_t task) {
      double* totals = workspace + 2 * cut.tasks() + 2 * width * cut.chunk_of(task);
      backward_task(cut.rows(task), cut.channels(task), workspace + 2 * task, totals,
                    totals + width);
    });
    write_gradients(gradients, workspace, cut.tasks(), cut.chunks());
  }

 private:
  template <int64_t kSize>
  struct Tile {
    alignas(64) Real values[kSize];
  };

  template <class Body>
  void run(const Partition& cut, const Body& body) const {
    detail::parallel_for(cut.parallel() ? call_.executor : nullptr, cut.tasks(), body);
  }

  [[nodiscard]] bool should_stream() const {
    const int64_t size = element_size(call_.x.dtype);
    const auto streams = [&](const dyt_output& out) {
      const auto offsets = reinterpret_cast<std::uintptr_t>(out.data) | out.row_stride * size |
                           (image_ ? call_.shape.inner * size : 0);
      return out.data == nullptr ||
             (offsets % 64 == 0 && out.data != call_.x.data && out.data != call_.other.data);
    };
    return call_.shape.rows * call_.shape.channels * call_.shape.inner * size >= kStreamBytes &&
           streams(call_.out) && streams(call_.sum);
  }

  // A parameter's values as Real: where they lie if they can be used there, or else in `tile`.
  const Real* stage(dyt_parameter parameter, Range channels, Real absent, Real* tile) const {
    if (parameter.data == nullptr) {
      std::fill_n(tile, channels.size(), absent);
      return tile;
    }
    const void* first = advance(parameter.data, parameter.dtype, channels.begin);
    if (parameter.dtype == dtype_of<Real>) return static_cast<const Real*>(first);
    kernels_.conversions[parameter.dtype].to_real(first, tile, channels.size());
    return tile;
  }

  Block start_block(Range channels, Real* weight) const {
    Block block;
    block.alpha = alpha_;
    block.shift = shift_;
    block.stream = should_stream();
    block.weight = stage(call_.layer.weight, channels, 1, weight);
    return block;
  }

  // With channels last a block is rows by channels; in an image it is channels by pixels.
  template <class Visit>
  void for_each_block(Block& block, Range rows, Range channels, int64_t max_pixels,
                      const Visit& visit) const {
    const int64_t inner = call_.shape.inner;
    const auto visit_at = [&](int64_t row, int64_t offset) {
      const auto place = [&](auto& plane, const auto& tensor) {
        if (tensor.data == nullptr) return;
        const int64_t stride = image_ ? inner : tensor.row_stride;
        plane = {advance(tensor.data, tensor.dtype, row * tensor.row_stride + offset), stride,
                 prefetch_distance(block.columns, stride, element_size(tensor.dtype))};
      };
      place(block.x, call_.x);
      place(block.other, call_.other);
      place(block.out, call_.out);
      place(block.sum, call_.sum);
      visit(block);
    };
    if (!image_) {
      block.rows = rows.size();
      block.columns = channels.size();
      return visit_at(rows.begin, channels.begin);
    }
    block.rows = channels.size();
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      for (int64_t pixel = 0; pixel < inner; pixel += max_pixels) {
        block.columns = std::min(max_pixels, inner - pixel);
        visit_at(row, channels.begin * inner + pixel);
      }
    }
  }

  void backward_task(Range rows, Range channels, double* scalars, double* dweight,
                     double* dbias) const {
    const int64_t count = channels.size();
    Tile<kTile> weight;
    Tile<kTile> short_dweight;
    Tile<kTile> short_dbias;
    Block block = start_block(channels, weight.values);
    Sums sums{0, 0, short_dweight.values, short_dbias.values};
    const auto drain = kernels_.conversions[call_.x.dtype].drain;
    std::fill_n(short_dweight.values, ceil_div(count, kPadding) * kPadding, Real{0});
    std::fill_n(short_dbias.values, ceil_div(count, kPadding) * kPadding, Real{0});
    std::fill_n(dweight + channels.begin, count, 0.0);
    std::fill_n(dbias + channels.begin, count, 0.0);
    for (int64_t row = rows.begin; row < rows.end; row += kSumRows) {
      const Range some{row, std::min(rows.end, row + kSumRows)};
      for_each_block(block, some, channels, kSumColumns, [&](const Block& placed) {
        operations_.backward(placed, sums);
        drain(short_dweight.values, dweight + channels.begin, count);
        drain(short_dbias.values, dbias + channels.begin, count);
      });
    }
    scalars[0] = sums.alpha;
    scalars[1] = sums.shift;
  }

  // Adds up `parts` vectors of `count` values, `stride` apart and always in one order.
  void write_total(void* to, dyt_dtype dtype, const double* first, int64_t count, int64_t parts,
                   int64_t stride) const {
    if (to == nullptr) return;
    for (int64_t begin = 0; begin < count; begin += kTile) {
      const int64_t size = std::min(kTile, count - begin);
      double total[kTile];
      std::fill_n(total, size, 0.0);
      for (int64_t part = 0; part < parts; ++part) {
        for (int64_t i = 0; i < size; ++i) total[i] += first[part * stride + begin + i];
      }
      Tile<kTile> rounded;
      std::copy_n(total, size, rounded.values);
      kernels_.conversions[dtype].from_real(rounded.values, advance(to, dtype, begin), size);
    }
  }

  void write_gradients(const dyt_gradients& gradients, const double* workspace, int64_t tasks,
                       int64_t chunks) const {
    const dyt_layer& layer = call_.layer;
    const int64_t width = call_.shape.channels;
    const double* vectors = workspace + 2 * tasks;
    write_total(gradients.alpha, layer.alpha.dtype, workspace, 1, tasks, 2);
    write_total(gradients.shift, layer.shift.dtype, workspace + 1, 1, tasks, 2);
    write_total(gradients.weight, layer.weight.dtype, vectors, width, chunks, 2 * width);
    write_total(gradients.bias, layer.bias.dtype, vectors + width, width, chunks, 2 * width);
  }

  const Call& call_;
  bool image_;
  bool mixed_;
  const Kernels& kernels_;
  const Operations& operations_;
  double alpha_;
  double shift_;
};

}  // namespace

void forward(const Call& call) {
  if (is_empty(call.shape)) return;
  if (call.x.dtype == DYT_FLOAT64) return Driver<double>(call).forward();
  Driver<float>(call).forward();
}

void backward(const Call& call, const dyt_gradients& gradients, double* workspace) {
  if (call.x.dtype == DYT_FLOAT64) return Driver<double>(call).backward(gradients, workspace);
  Driver<float>(call).backward(gradients, workspace);
}

std::size_t workspace_size(std::int64_t channels) {
  return 2 * sizeof(double) *
         (Partition::max_tasks(channels) + Partition::max_chunks(channels) * channels);
}

}  // namespace dyt::cpu
