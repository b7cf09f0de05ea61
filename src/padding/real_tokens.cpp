#include "padding/real_tokens.hpp"

#include <algorithm>

namespace dyt::padding {

KnownLayouts::Key RealTokens::key_of(const Call& call, const Shape& shape) const {
  std::vector<std::string> names;
  for (const Mask& mask : trials_.masks().all()) names.push_back(mask.name);
  return {call, shape.size(), names};
}

const Measurement& RealTokens::learn() {
  if (measurement_) return *measurement_;
  Measurement measured(trials_);
  const std::vector<Match> matches = measured.matches();
  if (!known_.added_are_real) known_.added_are_real = measured.added_tokens_matter(matches);
  for (std::size_t place = 0; place < matches.size(); ++place) {
    const Sketch& sketch = measured.calls()[place];
    const auto [entry, is_new] =
        known_.matches.try_emplace(key_of(sketch.call, sketch.shape), matches[place]);
    Match& known = entry->second;
    if (is_new || !known) continue;
    std::vector<Layout> both = matches[place].value_or(std::vector<Layout>());
    std::erase_if(both, [&](const Layout& each) { return std::ranges::count(*known, each) == 0; });
    known = both.empty() ? matches[place] : both;
  }
  return measurement_.emplace(std::move(measured));
}

std::vector<Flags> RealTokens::flags_by(const std::vector<Layout>& layouts, const Shape& shape) {
  const Masks& masks = trials_.masks();
  const auto adds_tokens = [&](const Layout& layout) {
    return masks.adds_tokens(layout, shape) && masks.flags(layout, shape);
  };
  if (!known_.added_are_real && std::ranges::any_of(layouts, adds_tokens)) learn();
  std::vector<Flags> found;
  for (const Layout& layout : layouts) {
    if (auto real = masks.flags(layout, shape, known_.added_are_real.value_or(true)))
      found.push_back(std::move(*real));
  }
  return found;
}

std::optional<Flags> RealTokens::at(const Call& call, const Shape& shape) {
  const KnownLayouts::Key key = key_of(call, shape);
  if (!known_.matches.contains(key)) learn();
  if (!known_.matches.contains(key)) return std::nullopt;
  if (const Match layouts = known_.matches.at(key); layouts && !layouts->empty()) {
    const std::vector<Flags> flags = flags_by(*layouts, shape);
    if (!flags.empty() && std::ranges::count(flags, flags[0]) == std::ssize(flags)) return flags[0];
    learn();  // Earlier batches could not tell these layouts apart.
  }
  const Match layouts = known_.matches.at(key);
  if (!layouts) return learn().unchanged(call, shape);
  const std::vector<Flags> flags = flags_by(*layouts, shape);
  return flags.empty() ? std::nullopt : std::optional(flags[0]);
}

}  // namespace dyt::padding
