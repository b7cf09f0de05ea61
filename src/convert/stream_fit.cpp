#include "convert/stream_fit.hpp"

#include "convert/refit.hpp"

namespace dyt::converter {

void StreamFit::visit(Passes& passes, const Stop& stop) {
  const std::string name = graph::name_of(work_.model.graph(), stop.norm);
  if (stage_ == stream_.stages.size() || stage().norms[norm_].module != stop.norm) {
    throw Unsuitable("its norms do not run in the same order on every batch, as at " + name);
  }
  if (stop.rows < 2) {
    throw Unsuitable(name + " saw " + std::to_string(stop.rows) + " tokens that are not padding");
  }
  if (stage_ > 0 && stop.rows != x_.rows()) {
    throw Unsuitable("the number of tokens changes along the stream, at " + name);
  }

  if (norm_ == 0) {
    importance_ = importance(passes, stop);
    if (stage_ == 0) {
      enter(passes, stop);
    } else {
      write(passes, stop);
      rewrite_waiting_readers();
    }
  }
  Output output = replace(passes, stop);
  passes.set_output(output.rows);
  if (output.estimate) waiting_.emplace_back(&stage().norms[norm_], std::move(*output.estimate));

  if (++norm_ < stage().norms.size()) return;
  if (is_last_stage()) {
    rewrite_waiting_readers();
    x_ = {};
  }
  original_ = {};
  norm_ = 0;
  ++stage_;
}

void StreamFit::rewrite_waiting_readers() {
  for (const auto& [norm, estimate] : waiting_) rewrite_readers(work_, *norm, estimate);
  waiting_.clear();
  after_readers();
  work_.write_layers();
}

const Matrix& StreamFit::original(Passes& passes, const Stop& stop) {
  if (original_.rows() == 0) original_ = work_.original_input(passes, stop, stop.rows);
  return original_;
}

void StreamFit::finish() const {
  if (stage_ == stream_.stages.size()) return;
  throw Unsuitable("no batch reaches " +
                   graph::name_of(work_.model.graph(), stage().norms[norm_].module));
}

}  // namespace dyt::converter
