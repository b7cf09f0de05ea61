#include "convert/convert.hpp"

#include "convert/carried_stream.hpp"
#include "convert/curve_stream.hpp"
#include "convert/curves.hpp"
#include "convert/even_stream.hpp"
#include "convert/repeats.hpp"
#include "convert/survey.hpp"

namespace dyt::converter {
namespace {

using StreamFits = std::map<ModuleId, std::shared_ptr<StreamFit>>;  // for each norm on a stream

StreamFits prepare(Work& work, const std::vector<graph::Stream>& streams) {
  const bool carries = work.options.method == Method::carrier;
  const bool evens = work.options.evens_channels;
  std::vector<Survey> surveys = carries || evens ? survey(work, streams) : std::vector<Survey>();
  StreamFits fits;
  for (std::size_t i = 0; i < streams.size(); ++i) {
    std::shared_ptr<StreamFit> fit;
    if (carries) {
      fit = std::make_shared<CarriedStreamFit>(work, streams[i], std::move(surveys[i]));
    } else if (evens && can_be_evened(work, streams[i])) {
      fit = std::make_shared<EvenStreamFit>(work, streams[i], std::move(surveys[i]));
    } else {
      fit = std::make_shared<CurveStream>(work, streams[i]);
    }
    for (const graph::Stage& stage : streams[i].stages) {
      for (const graph::StreamNorm& norm : stage.norms) fits[norm.module] = fit;
    }
  }
  return fits;
}

void fit_in_order(Work& work, const StreamFits& fits, LoneNorms& lone_norms) {
  const std::unique_ptr<Passes> passes = work.model.start(Batches::all, work.result.streams);
  while (const std::optional<Stop> stop = passes->advance()) {
    if (const auto found = fits.find(stop->norm); found != fits.end()) {
      found->second->visit(*passes, *stop);
    } else if (!work.norm(stop->norm).is_kept) {
      lone_norms.visit(*passes, *stop);
    }
  }
  for (const auto& [norm, fit] : fits) fit->finish();
}

}  // namespace

Conversion convert(Model& model, Algebra& algebra, const Options& options) {
  Work work(model, algebra, options);

  // 1. Find each residual stream, with the linear layers that read it and write to it.
  work.result.streams = plan(model.graph(), model.norms(), options);

  // 2. For a carried scale or even channels, measure each stream, to choose its basis.
  const StreamFits fits = prepare(work, work.result.streams);

  // 3. Go through the norms in order, each on what those before it give. On a stream, refit the
  //    writers, fit the offset or the curve, and refit the readers. Elsewhere, fit a curve.
  LoneNorms lone_norms(work);
  fit_in_order(work, fits, lone_norms);

  // 4. Put right the gain of any layer that runs again on its own output.
  rescale_repeated_layers(work, lone_norms.finish());
  return std::move(work.result);
}

}  // namespace dyt::converter
