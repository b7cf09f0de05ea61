#include "convert/matrix.hpp"

#include <sys/mman.h>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <new>
#include <numeric>

namespace dyt::converter {
namespace {

constexpr std::size_t kCacheLine = 64;
constexpr std::size_t kHugePage = std::size_t{2} << 20;
constexpr std::size_t kBeyondTheHeap = std::size_t{64} << 20;
constexpr Index kTile = 32;

// Touching a large matrix's memory one small page at a time takes longer than filling it.
std::shared_ptr<void> allocate(std::size_t bytes) {
  const std::size_t alignment = bytes >= 2 * kHugePage ? kHugePage : kCacheLine;
  bytes = (bytes / alignment + 1) * alignment;
#ifdef __GLIBC__
  // These get pages of their own, beside those that a front end's passes have left empty.
  if (bytes >= kBeyondTheHeap) malloc_trim(0);
#endif
  void* memory = std::aligned_alloc(alignment, bytes);
  if (memory == nullptr) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  if (alignment == kHugePage) madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  return {memory, std::free};
}

}  // namespace

Matrix::Matrix(Index rows, Index columns)
    : memory_(allocate(sizeof(float) * rows * columns)),
      data_(static_cast<float*>(memory_.get())),
      rows_(rows),
      columns_(columns),
      stride_(columns) {}

Matrix Matrix::zeros(Index rows, Index columns) {
  Matrix result(rows, columns);
  std::fill_n(result.data_, rows * columns, 0.0F);
  return result;
}

Matrix Matrix::diagonal(ConstRow values) {
  Matrix result = zeros(std::ssize(values), std::ssize(values));
  for (Index i = 0; i < result.rows_; ++i) result[i][i] = values[i];
  return result;
}

Matrix Matrix::of_row(ConstRow values) {
  Matrix result(1, std::ssize(values));
  std::ranges::copy(values, result.data_);
  return result;
}

Matrix Matrix::gaussian(Index rows, Index columns, std::mt19937& random) {
  Matrix result(rows, columns);
  std::normal_distribution<float> normal;
  std::generate_n(result.data_, rows * columns, [&] { return normal(random); });
  return result;
}

Matrix Matrix::row_range(Index first, Index count) const {
  Matrix part = *this;
  part.data_ += first * stride_;
  part.rows_ = count;
  return part;
}

Matrix Matrix::column_range(Index first, Index count) const {
  Matrix part = *this;
  part.data_ += first;
  part.columns_ = count;
  return part;
}

Matrix Matrix::copy() const {
  Matrix result(rows_, columns_);
  result.assign(*this);
  return result;
}

Matrix Matrix::transposed() const {
  Matrix result(columns_, rows_);
  for (Index first = 0; first < rows_; first += kTile) {
    for (Index j = 0; j < columns_; ++j) {
      for (Index i = first; i < std::min(first + kTile, rows_); ++i) result[j][i] = (*this)[i][j];
    }
  }
  return result;
}

Matrix Matrix::rows_at(std::span<const Index> places) const {
  Matrix result(std::ssize(places), columns_);
  for (Index i = 0; i < result.rows_; ++i) std::ranges::copy((*this)[places[i]], result[i].begin());
  return result;
}

Vector Matrix::column(Index place) const {
  Vector values(rows_);
  for (Index i = 0; i < rows_; ++i) values[i] = (*this)[i][place];
  return values;
}

void Matrix::assign(const Matrix& values) const {
  for (Index i = 0; i < rows_; ++i) std::ranges::copy(values[i], (*this)[i].begin());
}

void Matrix::add(const Matrix& other, float factor) const {
  for (Index i = 0; i < rows_; ++i) add_scaled((*this)[i], other[i], factor);
}

void Matrix::scale(float factor) const {
  for (Index i = 0; i < rows_; ++i) converter::scale((*this)[i], factor);
}

void Matrix::scale_rows(ConstRow factors) const {
  for (Index i = 0; i < rows_; ++i) converter::scale((*this)[i], factors[i]);
}

Affine Affine::zeros(Index outputs, Index inputs) {
  return {Matrix::zeros(outputs, inputs), Vector(outputs)};
}

void Affine::add(const Affine& other) {
  weight.add(other.weight);
  add_scaled(bias, other.bias, 1);
}

float dot(ConstRow a, ConstRow b) {
  float total = 0;
#pragma omp simd reduction(+ : total)
  for (std::size_t i = 0; i < a.size(); ++i) total += a[i] * b[i];
  return total;
}

float sum(ConstRow values) {
  float total = 0;
#pragma omp simd reduction(+ : total)
  for (std::size_t i = 0; i < values.size(); ++i) total += values[i];
  return total;
}

float mean_square(ConstRow values) {
  return dot(values, values) / static_cast<float>(values.size());
}

bool is_finite(const Matrix& values) {
  for (Index i = 0; i < values.rows(); ++i) {
    if (!std::isfinite(dot(values[i], values[i]))) return false;
  }
  return true;
}

void add_scaled(Row to, ConstRow values, float factor) {
#pragma omp simd
  for (std::size_t i = 0; i < to.size(); ++i) to[i] += factor * values[i];
}

void scale(Row values, float factor) {
#pragma omp simd
  for (std::size_t i = 0; i < values.size(); ++i) values[i] *= factor;
}

void shift(Row values, float amount) {
#pragma omp simd
  for (std::size_t i = 0; i < values.size(); ++i) values[i] += amount;
}

Vector matrix_times(const Matrix& matrix, ConstRow values) {
  Vector result(matrix.rows());
  for (Index i = 0; i < matrix.rows(); ++i) result[i] = dot(matrix[i], values);
  return result;
}

float quantile(Vector values, double share) {
  const auto place = static_cast<Index>(share * static_cast<double>(values.size() - 1));
  std::ranges::nth_element(values, values.begin() + place);
  return values[place];
}

float to_bfloat16(double value) {
  int exponent = 0;
  const double fraction = std::frexp(value, &exponent);
  return static_cast<float>(std::ldexp(std::round(256 * fraction), exponent - 8));
}

}  // namespace dyt::converter
