// Matrices in the host's memory. The work on them that needs a BLAS is in algebra.hpp.
#pragma once

#include <cstdint>
#include <memory>
#include <random>
#include <span>
#include <vector>

namespace dyt::converter {

using Index = std::int64_t;
using Vector = std::vector<float>;
using Row = std::span<float>;
using ConstRow = std::span<const float>;

// Rows of floats. Like a span, a Matrix that is passed by value shares its memory.
class Matrix {
 public:
  Matrix() = default;
  Matrix(Index rows, Index columns);  // with no values yet

  static Matrix zeros(Index rows, Index columns);
  static Matrix diagonal(ConstRow values);
  static Matrix of_row(ConstRow values);
  static Matrix gaussian(Index rows, Index columns, std::mt19937& random);

  [[nodiscard]] Index rows() const { return rows_; }
  [[nodiscard]] Index columns() const { return columns_; }
  [[nodiscard]] Index stride() const { return stride_; }  // from one row to the next
  [[nodiscard]] float* data() const { return data_; }
  Row operator[](Index row) const {
    return {data_ + row * stride_, static_cast<std::size_t>(columns_)};
  }

  // Views of a part.
  [[nodiscard]] Matrix row_range(Index first, Index count) const;
  [[nodiscard]] Matrix column_range(Index first, Index count) const;

  // These have memory of their own.
  [[nodiscard]] Matrix copy() const;
  [[nodiscard]] Matrix transposed() const;
  [[nodiscard]] Matrix rows_at(std::span<const Index> places) const;
  [[nodiscard]] Vector column(Index place) const;

  void assign(const Matrix& values) const;
  void add(const Matrix& other, float factor = 1) const;
  void scale(float factor) const;
  void scale_rows(ConstRow factors) const;

 private:
  std::shared_ptr<void> memory_;
  float* data_ = nullptr;
  Index rows_ = 0;
  Index columns_ = 0;
  Index stride_ = 0;
};

// x -> weight * x + bias, where the weight is outputs x inputs.
struct Affine {
  Matrix weight;
  Vector bias;

  static Affine zeros(Index outputs, Index inputs);
  void add(const Affine& other);
};

float dot(ConstRow a, ConstRow b);
float sum(ConstRow values);
float mean_square(ConstRow values);
bool is_finite(const Matrix& values);
void add_scaled(Row to, ConstRow values, float factor);
void scale(Row values, float factor);
void shift(Row values, float amount);
Vector matrix_times(const Matrix& matrix, ConstRow values);

// The value below which lies this share of them. There must be one at least.
float quantile(Vector values, double share);
inline float median(Vector values) { return quantile(std::move(values), 0.5); }

// To the 8 significant bits of bfloat16, so that no cast of the model changes the value.
float to_bfloat16(double value);

}  // namespace dyt::converter
