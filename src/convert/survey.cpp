#include "convert/survey.hpp"

#include <cmath>

#include "convert/norms.hpp"

namespace dyt::converter {
namespace {

// sqrt(E[n^4] / E[n^2]): the size of a channel where it is large, however seldom that is.
void measure_peaks(const Matrix& normalised, Row peaks) {
  std::vector<double> second(peaks.size(), 1e-30), fourth(peaks.size());
  for (Index i = 0; i < normalised.rows(); ++i) {
    for (std::size_t c = 0; c < peaks.size(); ++c) {
      const double square = normalised[i][c] * normalised[i][c];
      second[c] += square;
      fourth[c] += square * square;
    }
  }
  for (std::size_t c = 0; c < peaks.size(); ++c) {
    peaks[c] = static_cast<float>(std::sqrt(fourth[c] / second[c]));
  }
}

void measure(Algebra& algebra, const Norm& norm, const Matrix& x, Index stage, Survey& survey) {
  Vector sigmas = sigmas_of(algebra, norm, x);
  const float usual = survey.sigmas[stage] = median(sigmas);
  normalise(algebra, norm, x);
  if (survey.peaks.rows() > 0) {
    measure_peaks(x, survey.peaks[stage]);
    return;
  }
  x.scale(1 / std::sqrt(static_cast<float>(x.rows() * survey.sigmas.size())));
  algebra.add_gram(x, survey.normalised_moments);
  scale(sigmas, 1 / usual);
  x.scale_rows(sigmas);
  algebra.add_gram(x, survey.moments);
}

}  // namespace

std::vector<Survey> survey(Work& work, const std::vector<graph::Stream>& streams) {
  std::vector<Survey> surveys(streams.size());
  std::map<ModuleId, std::pair<Survey*, Index>> stages;
  for (std::size_t s = 0; s < streams.size(); ++s) {
    const Index width = streams[s].width;
    const Index count = std::ssize(streams[s].stages);
    surveys[s].sigmas.assign(count, 1);
    if (streams[s].is_post_norm) {
      surveys[s].peaks = Matrix::zeros(count, width);
    } else {
      surveys[s].moments = Matrix::zeros(width, width);
      surveys[s].normalised_moments = Matrix::zeros(width, width);
    }
    for (Index i = 0; i < count; ++i)
      stages[streams[s].stages[i].norms[0].module] = {&surveys[s], i};
  }

  const std::unique_ptr<Passes> passes = work.model.start(Batches::few, {});
  while (const std::optional<Stop> stop = stages.empty() ? std::nullopt : passes->advance()) {
    if (const auto found = stages.extract(stop->norm); found && stop->rows > 0) {
      const auto [survey, stage] = found.mapped();
      measure(work.algebra, work.norm(stop->norm), work.input(*passes, *stop), stage, *survey);
    }
  }
  return surveys;
}

}  // namespace dyt::converter
