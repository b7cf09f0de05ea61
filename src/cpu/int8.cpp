// The int8 layer's C ABI: the table, and the lookup.
#include "dyt/int8.h"

#include <algorithm>
#include <cinttypes>
#include <cmath>

#include "common/arguments.hpp"
#include "common/element.hpp"
#include "common/error.hpp"
#include "common/parallel.hpp"
#include "cpu/driver.hpp"
#include "cpu/kernels.hpp"
#include "cpu/partition.hpp"

namespace {

using namespace dyt::detail;
using std::int64_t;

constexpr int kEntries = sizeof(dyt_int8_table);
// Fewer bytes are not worth waking a thread for.
constexpr int64_t kGrainBytes = 8 * dyt::cpu::kGrain;

double finite_scalar(const char* name, dyt_parameter parameter) {
  check_vector(name, parameter.data, parameter.dtype, 1);
  const double value = read_element(parameter.data, parameter.dtype);
  if (!std::isfinite(value)) reject("%s must be finite, but is %g", name, value);
  return value;
}

void check_quantization(const char* name, dyt_quantization of) {
  if (!std::isfinite(of.scale) || of.scale <= 0) {
    reject("the scale of %s must be positive and finite, but is %g", name, of.scale);
  }
  if (of.zero_point < INT8_MIN || of.zero_point > INT8_MAX) {
    reject("the zero point of %s must be from -128 to 127, but is %d", name, of.zero_point);
  }
}

Extent check_bytes(const char* name, const void* data, int64_t count) {
  if (count == 0) return {name};
  if (data == nullptr) reject("%s is NULL", name);
  return {name, reinterpret_cast<std::uintptr_t>(data), 1, static_cast<std::uint64_t>(count)};
}

// In place, by the float64 kernels, so that each squash is written once.
void apply_squash(dyt_squash squash, double (&values)[kEntries]) {
  const double one = 1;
  dyt::cpu::Call call{};
  call.form.examples = 1;
  call.layer.squash = squash;
  call.layer.alpha = {&one, DYT_FLOAT64};
  call.shape = {1, kEntries, 1};
  call.x = {values, 0, DYT_FLOAT64};
  call.out = {values, 0, DYT_FLOAT64};
  dyt::cpu::forward(call);
}

}  // namespace

dyt_status dyt_int8_make_table(const dyt_layer* layer, dyt_quantization x, dyt_quantization y,
                               dyt_int8_table* table) {
  return guarded([&] {
    if (layer == nullptr) reject("layer is NULL");
    if (table == nullptr) reject("table is NULL");
    if (layer->weight.data != nullptr || layer->bias.data != nullptr) {
      reject("one table cannot hold a weight or a bias for each channel; fold them away first");
    }
    check_squash(layer->squash);
    check_quantization("x", x);
    check_quantization("y", y);
    const double alpha = finite_scalar("alpha", layer->alpha);
    const double shift = layer->shift.data == nullptr ? 0 : finite_scalar("shift", layer->shift);

    double values[kEntries];
    for (int i = 0; i < kEntries; ++i) {
      const double steps = static_cast<std::int8_t>(i) - x.zero_point;
      values[i] = alpha * (x.scale * steps) + shift;
    }
    apply_squash(layer->squash, values);
    for (int i = 0; i < kEntries; ++i) {
      const double rounded = std::nearbyint(values[i] / y.scale) + y.zero_point;
      table->values[i] = static_cast<std::int8_t>(std::clamp<double>(rounded, INT8_MIN, INT8_MAX));
    }
  });
}

dyt_status dyt_int8_forward(const dyt_int8_table* table, int64_t count, const int8_t* x, int8_t* y,
                            const dyt_executor* executor) {
  return guarded([&] {
    check_executor(executor);
    if (count < 0 || count > int64_t{1} << 60) {
      reject("count must be from 0 to 2^60, but is %" PRId64, count);
    }
    const Extent read = check_bytes("x", x, count);
    const Extent written = check_bytes("y", y, count);
    check_apart(written, check_bytes("table", table, kEntries));
    if (!same_place(written, read)) check_apart(written, read);

    const auto look_up = dyt::cpu::active_kernels().look_up;
    const bool stream = count >= dyt::cpu::kStreamBytes && x != y;
    const int64_t tasks =
        executor == nullptr ? 1 : std::clamp<int64_t>(count / kGrainBytes, 1, dyt::cpu::kMaxTasks);
    const int64_t share = count / tasks & -64;
    parallel_for(executor, tasks, [&](int64_t task) {
      const int64_t begin = task * share;
      look_up(reinterpret_cast<const std::uint8_t*>(table->values),
              reinterpret_cast<const std::uint8_t*>(x) + begin,
              reinterpret_cast<std::uint8_t*>(y) + begin, task + 1 < tasks ? share : count - begin,
              stream);
    });
  });
}
