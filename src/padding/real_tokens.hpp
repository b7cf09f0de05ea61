// Tells which tokens of a norm's input are real. A layout that was measured is remembered, so later
// batches need no extra pass. Where none fits, every padded batch is run twice.
#pragma once

#include <tuple>

#include "padding/measurement.hpp"

namespace dyt::padding {

// What a model's batches have shown so far.
struct KnownLayouts {
  // A call, the rank of its tokens, and the names of the masks that have padding.
  using Key = std::tuple<Call, std::size_t, std::vector<std::string>>;

  std::map<Key, Match> matches;
  std::optional<bool> added_are_real;
};

// Of one batch. Both arguments must outlive it.
class RealTokens {
 public:
  RealTokens(KnownLayouts& known, Trials& trials) : known_(known), trials_(trials) {}

  // Measures the batch, unless that was done.
  const Measurement& learn();
  // Nothing if all are real.
  std::optional<Flags> at(const Call& call, const Shape& shape);

 private:
  [[nodiscard]] KnownLayouts::Key key_of(const Call& call, const Shape& shape) const;
  std::vector<Flags> flags_by(const std::vector<Layout>& layouts, const Shape& shape);

  KnownLayouts& known_;
  Trials& trials_;
  std::optional<Measurement> measurement_;
};

}  // namespace dyt::padding
