#include "cpu/driver.hpp"

#include <algorithm>
#include <cstdint>
#include <numeric>

#include "common/element.hpp"
#include "common/layer_arguments.hpp"
#include "common/parallel.hpp"
#include "cpu/kernels.hpp"
#include "cpu/mixed.hpp"
#include "cpu/partition.hpp"

namespace dyt::cpu {
namespace {

using detail::advance;
using detail::element_size;
using detail::is_per_channel;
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

Inner inner_of(const Call& call) {
  if (is_per_channel(call.form)) return kPerChannel;
  return call.layer.shift.data != nullptr ? kShifted : kScaled;
}

// Adding -0 keeps every sign.
constexpr double kNothing = -0.0;

double one_value(dyt_parameter parameter, std::int32_t per_channel) {
  if (parameter.data == nullptr || per_channel != 0) return kNothing;
  return detail::read_element(parameter.data, parameter.dtype);
}

// Per-channel alphas and shifts double the arrays that a tile keeps in the L1 cache.
int64_t backward_tile(const dyt_form& form) { return is_per_channel(form) ? kTile / 2 : kTile; }

// Backward's sums that have a value for each channel, in the order of the workspace.
enum Vector { kWeight, kBias, kAlphas, kShifts, kVectors };

int64_t vectors_of(const dyt_form& form) { return is_per_channel(form) ? kVectors : kAlphas; }

template <class Real>
class Driver {
 public:
  explicit Driver(const Call& call)
      : call_(call),
        image_(call.shape.inner > 1),
        mixed_(is_mixed(call)),
        kernels_(active_kernels()),
        operations_(kernels_.operations[call.layer.squash][mixed_ ? DYT_FLOAT32 : call.x.dtype]
                                       [image_ ? kAlongRows : kAlongColumns][inner_of(call)]),
        alpha_(one_value(call.layer.alpha, call.form.alpha_per_channel)),
        shift_(one_value(call.layer.shift, call.form.shift_per_channel)) {}

  void forward() const {
    const dyt_form& form = call_.form;
    const Partition cut(call_.shape, form.examples, kGrain,
                        is_per_channel(form) ? kTile : kForwardTile);
    const bool drops_sum = call_.other.data != nullptr && call_.sum.data == nullptr;
    run(cut, [&](int64_t task) {
      const Range channels = cut.channels(task);
      const int64_t example = cut.example_of(task);
      Staged<kForwardTile> staged;
      Tile<kForwardTile> bias;
      Block block = start_block(example, channels, staged);
      if (mixed_ || drops_sum) block.stream = false;
      block.bias =
          stage(call_.layer.bias, example * form.bias_stride, channels, kNothing, bias.values);
      for_each_block(block, cut.rows(task), channels, call_.shape.inner, [&](Block& placed) {
        if (mixed_) return MixedForward(call_, kernels_, operations_.forward)(placed);
        if (call_.other.data == nullptr) return operations_.forward(placed);
        // A sum that nobody wants rests where y is about to overwrite it.
        if (drops_sum) placed.sum = placed.out;
        operations_.add_forward(placed);
      });
    });
  }

  // The workspace holds {dalpha, dshift} for each task, then each Vector for each chunk.
  void backward(const dyt_gradients& gradients, double* workspace) const {
    const dyt_form& form = call_.form;
    if (is_empty(call_.shape)) return write_gradients(gradients, workspace, 0, 0);
    // Each task clears and adds up its own sums, so it needs more work to pay for that.
    const Partition cut(call_.shape, form.examples, 2 * kGrain, backward_tile(form));
    const int64_t chunk_size = vectors_of(form) * call_.shape.channels;
    run(cut, [&](int64_t task) {
      double* vectors = workspace + 2 * cut.tasks() + chunk_size * cut.chunk_of(task);
      backward_task(cut, task, workspace + 2 * task, vectors);
    });
    write_gradients(gradients, workspace, cut.tasks(), cut.chunks());
  }

 private:
  template <int64_t kSize>
  struct Tile {
    alignas(64) Real values[kSize];
  };

  // Room for the parameters that a task has to convert or repeat.
  template <int64_t kSize>
  struct Staged {
    Tile<kSize> weight;
    Tile<kSize / 2> alphas;
    Tile<kSize / 2> shifts;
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
  const Real* stage(dyt_parameter parameter, int64_t offset, Range channels, double absent,
                    Real* tile) const {
    if (parameter.data == nullptr) {
      std::fill_n(tile, channels.size(), static_cast<Real>(absent));
      return tile;
    }
    const void* first = advance(parameter.data, parameter.dtype, offset + channels.begin);
    if (parameter.dtype == dtype_of<Real>) return static_cast<const Real*>(first);
    kernels_.conversions[parameter.dtype].to_real(first, tile, channels.size());
    return tile;
  }

  template <int64_t kSize>
  Block start_block(int64_t example, Range channels, Staged<kSize>& staged) const {
    const dyt_form& form = call_.form;
    const dyt_layer& layer = call_.layer;
    Block block;
    block.alpha = alpha_;
    block.shift = shift_;
    block.stream = should_stream();
    block.weight =
        stage(layer.weight, example * form.weight_stride, channels, 1, staged.weight.values);
    if (is_per_channel(form)) {
      // The one that has a single value, if either has, is repeated.
      const dyt_parameter alphas = form.alpha_per_channel != 0 ? layer.alpha : dyt_parameter{};
      const dyt_parameter shifts = form.shift_per_channel != 0 ? layer.shift : dyt_parameter{};
      block.alphas = stage(alphas, 0, channels, alpha_, staged.alphas.values);
      block.shifts = stage(shifts, 0, channels, shift_, staged.shifts.values);
    }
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

  void backward_task(const Partition& cut, int64_t task, double* scalars, double* vectors) const {
    const Range rows = cut.rows(task);
    const Range channels = cut.channels(task);
    const int64_t count = channels.size();
    const int64_t used = vectors_of(call_.form);
    const auto totals = [&](int64_t vector) {
      return vectors + vector * call_.shape.channels + channels.begin;
    };
    Staged<kTile> staged;
    Tile<kTile> short_sums[kVectors];
    Block block = start_block(cut.example_of(task), channels, staged);
    Sums sums{0,
              0,
              short_sums[kWeight].values,
              short_sums[kBias].values,
              short_sums[kAlphas].values,
              short_sums[kShifts].values};
    const auto drain = kernels_.conversions[call_.x.dtype].drain;
    for (int64_t vector = 0; vector < used; ++vector) {
      std::fill_n(short_sums[vector].values, ceil_div(count, kPadding) * kPadding, Real{0});
      std::fill_n(totals(vector), count, 0.0);
    }
    for (int64_t row = rows.begin; row < rows.end; row += kSumRows) {
      const Range some{row, std::min(rows.end, row + kSumRows)};
      for_each_block(block, some, channels, kSumColumns, [&](const Block& placed) {
        operations_.backward(placed, sums);
        for (int64_t vector = 0; vector < used; ++vector) {
          drain(short_sums[vector].values, totals(vector), count);
        }
      });
    }
    // Where only one of the two has a value a channel, the other was repeated.
    const auto scalar = [&](double sum, Vector vector, std::int32_t per_channel) {
      if (used <= vector || per_channel != 0) return sum;
      return std::accumulate(totals(vector), totals(vector) + count, 0.0);
    };
    scalars[0] = scalar(sums.alpha, kAlphas, call_.form.alpha_per_channel);
    scalars[1] = scalar(sums.shift, kShifts, call_.form.shift_per_channel);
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
    const dyt_form& form = call_.form;
    const dyt_layer& layer = call_.layer;
    const int64_t width = call_.shape.channels;
    const int64_t chunk_size = vectors_of(form) * width;
    const auto write_vector = [&](void* to, dyt_dtype dtype, Vector vector, int64_t stride) {
      const int64_t examples = stride != 0 ? form.examples : 1;
      const int64_t parts = chunks / examples;
      for (int64_t example = 0; example < examples && to != nullptr; ++example) {
        const int64_t offset = example * parts * chunk_size + vector * width;
        write_total(advance(to, dtype, example * width), dtype, workspace + 2 * tasks + offset,
                    width, parts, chunk_size);
      }
    };
    const auto write_inner = [&](void* to, dyt_dtype dtype, Vector vector, bool per_channel) {
      if (per_channel) return write_vector(to, dtype, vector, 0);
      write_total(to, dtype, workspace + (vector - kAlphas), 1, tasks, 2);
    };
    write_inner(gradients.alpha, layer.alpha.dtype, kAlphas, form.alpha_per_channel != 0);
    write_inner(gradients.shift, layer.shift.dtype, kShifts, form.shift_per_channel != 0);
    write_vector(gradients.weight, layer.weight.dtype, kWeight, form.weight_stride);
    write_vector(gradients.bias, layer.bias.dtype, kBias, form.bias_stride);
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

std::size_t workspace_size(const dyt_form& form, std::int64_t channels) {
  const int64_t tile = backward_tile(form);
  const int64_t chunks = Partition::max_chunks(channels, form.examples, tile);
  return sizeof(double) * (2 * Partition::max_tasks(channels, form.examples, tile) +
                           vectors_of(form) * chunks * channels);
}

}  // namespace dyt::cpu
