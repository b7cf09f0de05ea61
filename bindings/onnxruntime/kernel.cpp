#include "kernel.hpp"

#include <algorithm>
#include <atomic>
#include <functional>
#include <numeric>
#include <span>

#include "dyt/base.hpp"
#include "dyt/detail/channel_axes.hpp"
#include "dyt/layer.h"

namespace dyt::onnx {
namespace {

using std::int64_t;

// A piece's sum is still in the cache when the layer reads it.
constexpr int64_t kPieceElements = 8192;

[[noreturn]] void reject(const std::string& message) { throw std::invalid_argument(message); }

std::string describe(const Sizes& sizes) {
  std::string text;
  for (const int64_t size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "(" + text + ")";
}

int64_t product(std::span<const int64_t> sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
}

// The C API cannot tell a missing attribute from one of another type, so neither has a default.
void require_attribute(const OrtApi& api, OrtStatus* status, const char* what) {
  if (status == nullptr) return;
  api.ReleaseStatus(status);
  reject(std::string("a node of the domain dyt needs the ") + what);
}

dyt_squash read_squash(const OrtApi& api, const OrtKernelInfo* info) {
  std::size_t size = 0;
  require_attribute(api, api.KernelInfoGetAttribute_string(info, "squash", nullptr, &size),
                    "string attribute squash");
  std::string name(size, '\0');
  check(api, api.KernelInfoGetAttribute_string(info, "squash", name.data(), &size));
  name.pop_back();
  std::string known;
  for (dyt_squash squash = 0; squash < DYT_SQUASH_COUNT; ++squash) {
    if (name == dyt_squash_name(squash)) return squash;
    known.append(dyt_squash_name(squash)).append(", ");
  }
  reject("squash must be one of " + known + "but is '" + name + "'");
}

bool read_channels_first(const OrtApi& api, const OrtKernelInfo* info) {
  int64_t value = 0;
  require_attribute(api, api.KernelInfoGetAttribute_int64(info, "channels_first", &value),
                    "integer attribute channels_first");
  if (value != 0 && value != 1) {
    reject("channels_first must be 0 or 1, but is " + std::to_string(value));
  }
  return value == 1;
}

// Alpha and the shift may have one value, the weight and the bias values for each example, and all
// of them a value for each channel.
enum Role { kInner, kOuter, kPerChannelOnly };

struct Parameter {
  const char* name;
  const Tensor& tensor;
  Role role;

  [[nodiscard]] bool varies() const {
    return tensor.given() && (role != kInner || product(tensor.sizes) > 1);
  }
};

// The channels are the axes that the parameters cover. Without any, the last axis will do.
detail::ChannelAxes channels_of(const Sizes& x, std::initializer_list<Parameter> parameters,
                                bool first) {
  const auto has_batch = [&](const Parameter& each) {
    return each.role == kOuter && each.tensor.sizes.size() == x.size() && x.size() > 1;
  };
  const Parameter* lead = nullptr;  // the first with no batch axis, if there is one
  for (const Parameter& each : parameters) {
    if (each.varies() && (lead == nullptr || (has_batch(*lead) && !has_batch(each)))) lead = &each;
  }
  if (lead == nullptr) return {x, x.empty() ? 0 : x.size() - 1, x.empty() ? 0U : 1U};

  std::span covered(lead->tensor.sizes);
  if (has_batch(*lead)) {
    covered = covered.subspan(1);
    while (covered.size() > 1 && (first ? covered.back() : covered.front()) == 1) {
      covered = covered.subspan(first ? 0 : 1, covered.size() - 1);
    }
  }
  const int64_t start = first ? 1 : std::ssize(x) - std::ssize(covered);
  const detail::ChannelAxes axes{x, static_cast<std::size_t>(start), covered.size()};
  const auto fits = [&](const Parameter& each) {
    const Sizes& sizes = each.tensor.sizes;
    return axes.is_per_channel(sizes) || (each.role == kOuter && axes.is_per_example(sizes));
  };
  if (start < 0 || start + covered.size() > x.size() || !fits(*lead)) {
    reject(std::string(lead->name) + " has the shape " + describe(lead->tensor.sizes) +
           ", which must be " + (first ? "the axes after the first" : "the last axes") +
           " of x, but x has " + describe(x));
  }
  for (const Parameter& each : parameters) {
    if (each.varies() && !fits(each)) {
      reject(std::string(each.name) + (each.role == kInner ? " must hold one value or" : " must") +
             " have the shape of " + lead->name + ", " + describe(lead->tensor.sizes) +
             ", but has " + describe(each.tensor.sizes));
    }
  }
  return axes;
}

// dyt_add_forward with a third addend, for channels last. sum may be x, and y the residual.
struct BiasedSum {
  const dyt_form& form;
  const dyt_layer& layer;
  dyt_shape shape;
  const float* x;
  const float* x_bias;
  const float* residual;
  float* y;
  float* sum;
  int64_t piece_rows = std::max<int64_t>(1, kPieceElements / shape.channels);
  std::atomic<bool> failed = false;

  void run(const dyt_executor& executor) {
    const dyt_task task = [](int64_t begin, int64_t end, void* self) {
      for (int64_t i = begin; i < end; ++i) static_cast<BiasedSum*>(self)->piece(i);
    };
    const int64_t pieces = (shape.rows + piece_rows - 1) / piece_rows;
    if (executor.parallel_for(executor.context, pieces, task, this) != 0 || failed) {
      throw std::runtime_error("the kernel failed on one of the session's threads");
    }
  }

  void piece(int64_t index) {
    const int64_t width = shape.channels;
    const int64_t rows = std::min(piece_rows, shape.rows - index * piece_rows);
    const int64_t offset = index * piece_rows * width;
    for (int64_t at = offset; at < offset + rows * width; at += width) {
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) sum[at + i] = x[at + i] + x_bias[i];
    }
    const dyt_status status = dyt_form_add_forward(
        &form, &layer, {rows, width, 1}, {sum + offset, width, DYT_FLOAT32},
        {residual + offset, width, DYT_FLOAT32}, {y + offset, width, DYT_FLOAT32},
        {sum + offset, width, DYT_FLOAT32}, nullptr);
    if (status != DYT_OK) failed = true;
  }
};

}  // namespace

Kernel::Kernel(const OrtApi& api, const OrtKernelInfo* info, const Signature& signature)
    : api_(api),
      signature_(signature),
      squash_(read_squash(api, info)),
      channels_first_(read_channels_first(api, info)) {
  for (std::size_t index = 0; index < signature.inputs; ++index) {
    int constant = 0;
    const OrtValue* value = nullptr;
    check(api, api.KernelInfoGetConstantInput_tensor(info, index, &constant, &value));
    if (constant != 0) constants_[index].emplace().look_at(api, value);
  }
  for (std::size_t index = signature.inputs; index < kInputs; ++index) constants_[index].emplace();
}

void Kernel::compute(OrtKernelContext* raw) const {
  Context context(api_, raw);
  thread_local std::array<Tensor, kInputs> fetched;  // kept, so that a run allocates no sizes
  const auto input = [&](Input index) -> const Tensor& {
    if (const auto& constant = constants_[index]) return *constant;
    Tensor& tensor = fetched[index];
    tensor.look_at(api_, context.input(index));
    return tensor;
  };
  const Tensor& x = input(kX);
  const Tensor& weight = input(kWeight);
  const Tensor& bias = input(kBias);
  const Tensor& residual = input(kResidual);
  const Tensor& x_bias = input(kXBias);
  const Tensor& alpha = input(kAlpha);
  const Tensor& shift = input(kShift);
  const dyt_layer layer{squash_,
                        {alpha.data, DYT_FLOAT32},
                        {weight.data, DYT_FLOAT32},
                        {bias.data, DYT_FLOAT32},
                        {shift.data, DYT_FLOAT32}};
  if (layer.alpha.data == nullptr) reject("alpha must hold one value, but is empty");
  if (x_bias.given() && channels_first_) reject("x_bias needs channels_first to be 0");
  const Role outer = x_bias.given() ? kPerChannelOnly : kOuter;
  const detail::ChannelAxes axes = channels_of(x.sizes,
                                               {{"weight", weight, outer},
                                                {"bias", bias, outer},
                                                {"x_bias", x_bias, kPerChannelOnly},
                                                {"alpha", alpha, kInner},
                                                {"shift", shift, kInner}},
                                               channels_first_);
  const dyt_shape shape{product(axes.x.first(axes.first)),
                        product(axes.x.subspan(axes.first, axes.count)),
                        product(axes.x.subspan(axes.first + axes.count))};
  const auto has_more = [](const Tensor& tensor, int64_t size) {
    return tensor.given() && product(tensor.sizes) > size;
  };
  dyt_form form{sizeof form,
                has_more(alpha, 1),
                has_more(shift, 1),
                1,
                has_more(weight, shape.channels) ? shape.channels : 0,
                has_more(bias, shape.channels) ? shape.channels : 0};
  if (form.weight_stride != 0 || form.bias_stride != 0) form.examples = x.sizes[0];
  const bool adds = signature_.adds();
  if (adds && residual.sizes != x.sizes) {
    reject("residual must have the shape of x, " + describe(x.sizes) + ", but has " +
           describe(residual.sizes));
  }

  float* y = context.output(0, x.sizes);
  float* sum = adds ? context.output(1, x.sizes) : nullptr;
  if (!x.given()) return;
  const dyt_executor executor = context.executor();
  const int64_t stride = shape.channels * shape.inner;
  const dyt_tensor in{x.data, stride, DYT_FLOAT32};
  const dyt_output out{y, stride, DYT_FLOAT32};
  if (x_bias.given()) {
    BiasedSum{form, layer, shape, x.data, x_bias.data, residual.data, y, sum}.run(executor);
  } else if (adds) {
    dyt::check(dyt_form_add_forward(&form, &layer, shape, in, {residual.data, stride, DYT_FLOAT32},
                                    out, {sum, stride, DYT_FLOAT32}, &executor));
  } else {
    dyt::check(dyt_form_forward(&form, &layer, shape, in, out, &executor));
  }
}

}  // namespace dyt::onnx
