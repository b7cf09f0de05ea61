#include "onnx/tensor.hpp"

#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <cctype>
#include <type_traits>

#include "onnx/refusal.hpp"

namespace dyt::onnx {
namespace {

// Calls `use` with a value of the C++ type. False if there is none.
template <class Use>
bool with_type(Type type, Use use) {
  using Types = proto::TensorProto;
  const auto is = [&](Type each, auto value) { return type == each && (use(value), true); };
  return is(kFloat, float()) || is(Types::DOUBLE, double()) || is(kInt64, std::int64_t()) ||
         is(Types::INT32, std::int32_t()) || is(Types::INT16, std::int16_t()) ||
         is(Types::INT8, std::int8_t()) || is(Types::UINT64, std::uint64_t()) ||
         is(Types::UINT32, std::uint32_t()) || is(Types::UINT16, std::uint16_t()) ||
         is(Types::UINT8, std::uint8_t()) || is(Types::BOOL, std::uint8_t()) ||
         is(Types::FLOAT16, Ort::Float16_t()) || is(Types::BFLOAT16, Ort::BFloat16_t());
}

template <class To, class From>
To cast(From value) {
  if constexpr (std::is_arithmetic_v<To> && std::is_arithmetic_v<From>) {
    return static_cast<To>(value);
  } else {
    return static_cast<To>(static_cast<float>(value));
  }
}

}  // namespace

Index size_of(Type type) {
  Index size = 0;
  with_type(type, [&](auto value) { size = sizeof value; });
  return size;
}

bool is_real(Type type) {
  using Types = proto::TensorProto;
  return type == kFloat || type == Types::DOUBLE || type == Types::FLOAT16 ||
         type == Types::BFLOAT16;
}

std::string name_of(Type type) {
  std::string name = type == kFloat                       ? "float32"
                     : type == proto::TensorProto::DOUBLE ? "float64"
                                                          : proto::TensorProto::DataType_Name(type);
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
  return name;
}

Tensor Tensor::zeros(Type type, Shape shape) {
  const auto memory = std::make_shared<std::vector<std::int64_t>>(
      element_count(shape) * size_of(type) / Index{sizeof(std::int64_t)} + 1);
  return {type, std::move(shape), {memory, memory->data()}};
}

Tensor Tensor::sharing(const Matrix& rows, Shape shape) {
  return {kFloat, std::move(shape), {std::make_shared<Matrix>(rows), rows.data()}};
}

std::span<std::byte> Tensor::bytes() const {
  return {static_cast<std::byte*>(memory.get()), static_cast<std::size_t>(size() * size_of(type))};
}

Tensor Tensor::to(Type other) const {
  if (other == type) return *this;
  if (size_of(type) == 0 || size_of(other) == 0) {
    refuse("values of the type {} cannot be made {}", name_of(type), name_of(other));
  }
  // By way of float64, which holds any id or float32 exactly.
  std::vector<double> wide(size());
  with_type(type, [&]<class From>(From) {
    std::ranges::transform(as<From>(), wide.begin(), cast<double, From>);
  });
  Tensor result = zeros(other, shape);
  with_type(other, [&]<class To>(To) {
    std::ranges::transform(wide, result.as<To>().begin(), cast<To, double>);
  });
  return result;
}

}  // namespace dyt::onnx
