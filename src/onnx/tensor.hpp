// Values in memory, of one of ONNX's types.
#pragma once

#include <onnx/onnx_pb.h>

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>

#include "convert/matrix.hpp"
#include "graph/graph.hpp"

namespace dyt::onnx {

namespace proto = ::onnx;
using converter::Index;
using converter::Matrix;
using converter::Vector;
using graph::element_count;
using graph::Shape;

using Type = int;
inline constexpr Type kFloat = proto::TensorProto::FLOAT;
inline constexpr Type kInt64 = proto::TensorProto::INT64;

// A Tensor that is passed by value shares its memory.
struct Tensor {
  Type type = kFloat;
  Shape shape;
  std::shared_ptr<void> memory;

  static Tensor zeros(Type type, Shape shape);
  static Tensor sharing(const Matrix& rows, Shape shape);  // The rows must follow one another.

  [[nodiscard]] Index size() const { return element_count(shape); }
  [[nodiscard]] std::span<std::byte> bytes() const;
  template <class T>
  [[nodiscard]] std::span<T> as() const {
    return {static_cast<T*>(memory.get()), static_cast<std::size_t>(size())};
  }

  // Throws unless both types are plain numbers.
  [[nodiscard]] Tensor to(Type other) const;
};

using Values = std::map<std::string, Tensor>;

// Of one element. 0 for strings, and for types of less than a byte.
Index size_of(Type type);
bool is_real(Type type);
std::string name_of(Type type);

}  // namespace dyt::onnx
