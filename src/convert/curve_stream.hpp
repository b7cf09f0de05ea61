// A stream of the method "curve". It keeps its basis, and its writers aim at the original's stream
// divided by each token's sigma, so that one slope suits every token.
#pragma once

#include "convert/stream_fit.hpp"

namespace dyt::converter {

class CurveStream final : public StreamFit {
 public:
  using StreamFit::StreamFit;

 private:
  void enter(Passes& passes, const Stop& stop) override;
  void write(Passes& passes, const Stop& stop) override;
  Output replace(Passes& passes, const Stop& stop) override;
};

}  // namespace dyt::converter
