// The converter's products and factorisations, by OpenBLAS.
#pragma once

#include "convert/algebra.hpp"
#include "dyt/base.hpp"

namespace dyt::onnx {

// One for each core, or as OMP_NUM_THREADS says.
int thread_count();

class Blas final : public converter::Algebra {
 public:
  void multiply(const converter::Factor& a, const converter::Factor& b,
                const converter::Matrix& result, bool adds) override;
  void add_gram(const converter::Matrix& x, const converter::Matrix& sums) override;
  bool solve(const converter::Matrix& a, const converter::Matrix& b) override;
  converter::Vector eigen(const converter::Matrix& a) override;
  void orthonormalise(const converter::Matrix& rows) override;
  [[nodiscard]] const dyt_executor* executor() const override { return pool_.executor(); }

 private:
  ThreadPool pool_{thread_count()};
};

}  // namespace dyt::onnx
