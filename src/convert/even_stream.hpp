// A stream of the method "curve" for integer hardware, where one scale serves a whole tensor. It
// gets a basis in which all channels are of one size, and its writers aim at the original's stream
// divided by each token's sigma, so that no token stands out either.
#pragma once

#include "convert/basis.hpp"
#include "convert/refit.hpp"
#include "convert/stream_fit.hpp"

namespace dyt::converter {

// False if one of its norms stays, since that needs the original's basis.
bool can_be_evened(const Work& work, const graph::Stream& stream);

class EvenStreamFit final : public StreamFit {
 public:
  EvenStreamFit(Work& work, graph::Stream stream, Survey survey);

 private:
  void enter(Passes& passes, const Stop& stop) override;
  void write(Passes& passes, const Stop& stop) override;
  Output replace(Passes& passes, const Stop& stop) override;

  [[nodiscard]] bool refits() const { return work_.options.refits || !stream_.is_post_norm; }
  void standardise(Writers& writers);
  [[nodiscard]] Dyt layer_that_gives(const Matrix& wanted) const;

  Survey survey_;
  Basis basis_;
  EvenStream result_;
  Matrix block_input_;  // of the feed-forward block that writes the next stage, if one does
};

}  // namespace dyt::converter
