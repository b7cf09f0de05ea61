// A stream of the method "carrier": its writers also write each token's scale, as an offset.
//
// In a post-norm stream the offset passes through the DyT into the shortcut, and only a
// feed-forward block's added neurons can cancel it. So there only the norm after such a block gets
// an offset, and the others have one slope for all tokens.
#pragma once

#include <optional>

#include "convert/basis.hpp"
#include "convert/neurons.hpp"
#include "convert/offsets.hpp"
#include "convert/refit.hpp"
#include "convert/stream_fit.hpp"

namespace dyt::converter {

class CarriedStreamFit final : public StreamFit {
 public:
  CarriedStreamFit(Work& work, graph::Stream stream, Survey survey);

 private:
  // The stream, taken apart.
  struct Parts {
    Matrix signals;
    Vector offsets;
    Vector sigmas;
    float spread = 0;  // the median root mean square of a signal
  };

  // Of the feed-forward block that writes the next stage.
  struct BlockInput {
    Affine estimate;  // which gives it from the DyT's output
    Vector sigmas;    // of the original's shortcut; none if that is a norm's output
  };

  void enter(Passes& passes, const Stop& stop) override;
  void write(Passes& passes, const Stop& stop) override;
  Output replace(Passes& passes, const Stop& stop) override;
  void after_readers() override;

  [[nodiscard]] bool has_offset(std::size_t stage) const;
  [[nodiscard]] Parts take_apart(const Norm& norm) const;
  [[nodiscard]] Matrix missing_signal(const Matrix& original, const Vector& sigmas) const;
  void follow_massive_neuron(const Matrix& original, const Vector& sigmas);
  void fit_offsets(Writers& writers, Regression& regression, const Norm& norm);
  void fit_alpha(const Writers& writers, Regression& regression, const Parts& parts);
  void disturb(const Stop& stop);
  Output keep(const Norm& norm);
  [[nodiscard]] Dyt layer_for(const Norm& norm) const;
  [[nodiscard]] Affine to_bare(const Dyt& layer) const;
  bool has_drifted(Passes& passes, const Stop& stop, const Affine& to_normalised, const Matrix& y);

  Survey survey_;
  Precision precision_;
  CarriedStream result_;
  Basis basis_;
  Slope slope_;
  bool refits_;  // whether the linear layers are refitted to the original's stream
  std::optional<AddedNeurons> neurons_;
  BlockInput block_input_;
};

}  // namespace dyt::converter
