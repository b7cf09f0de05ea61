#include "convert/curve_stream.hpp"

#include "convert/curves.hpp"
#include "convert/norms.hpp"
#include "convert/refit.hpp"

namespace dyt::converter {

void CurveStream::enter(Passes& passes, const Stop& stop) { x_ = work_.input(passes, stop); }

void CurveStream::write(Passes& passes, const Stop& stop) {
  const Norm& norm = work_.norm(stop.norm);
  Writers writers(work_, passes, stop, stage(), {});
  if (norm.is_centred) writers.centre();
  writers.write_to(x_);

  const Matrix missing = with_one_sigma(work_.algebra, norm, original(passes, stop));
  missing.add(x_, -1);
  writers.add(Regression(work_, stop, writers.inputs(), importance_).fit(missing), x_);
  writers.store();
}

StreamFit::Output CurveStream::replace(Passes& passes, const Stop& stop) {
  Algebra& algebra = work_.algebra;
  const Norm& norm = work_.norm(stop.norm);
  Matrix y;
  if (norm.is_kept) {
    y = output_of(algebra, norm, x_);
  } else {
    CurveFit fit(work_, norm, Fitting::least_squares);
    fit.add(x_, original(passes, stop));
    Dyt layer = fit.layer();
    y = output_of(algebra, layer, work_.options.squash, x_);
    work_.add_result(stop.norm, std::move(layer));
  }
  if (stream_.is_post_norm) x_ = y;
  if (is_last_stage() && stop.norm == stage().norms.back().module) return {y, std::nullopt};

  Affine estimate{Matrix::diagonal(Vector(stream_.width, 1)), Vector(stream_.width)};
  refit_estimate(work_, stop, estimate, y, output_of(algebra, norm, original(passes, stop)),
                 importance_);
  return {algebra.map(estimate, y), estimate};
}

}  // namespace dyt::converter
