#include "padding/measurement.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

namespace dyt::padding {
namespace {

// Where padding leaks into real tokens, it still changes this many times as much as they do.
constexpr double kContrast = 2.5;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

Index rows_in(const Sketch& sketch) { return std::ssize(sketch.rows) / kSketchWidth; }
const float* row_of(const Sketch& sketch, Index row) { return &sketch.rows[row * kSketchWidth]; }

double squared_distance(const float* a, const float* b) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (Index i = 0; i < kSketchWidth; ++i) sum += (double{a[i]} - b[i]) * (double{a[i]} - b[i]);
  return sum;
}

double length_of(const float* row) {
  constexpr float origin[kSketchWidth] = {};
  return std::sqrt(squared_distance(row, origin));
}

const float* nearest_to(const float* row, const Sketch& others) {
  const float* nearest = row_of(others, 0);
  double least = kInfinity;
  for (Index i = 0; i < rows_in(others) && least > 0; ++i) {
    if (const double distance = squared_distance(row, row_of(others, i)); distance < least) {
      least = distance;
      nearest = row_of(others, i);
    }
  }
  return nearest;
}

Index count_changed(const std::vector<double>& changes) {
  return std::ranges::count_if(changes, [](double change) { return change > 0; });
}

// How much more its padding has changed than the real tokens that have. 0 unless all of it has.
double contrast_of(const Flags& real, const std::vector<double>& changes) {
  double padding = 0, padded = 0, leak = 0, leaking = 0;
  for (std::size_t token = 0; token < real.size(); ++token) {
    if (changes[token] == 0 && !real[token]) return 0;
    (real[token] ? leak : padding) += changes[token];
    (real[token] ? leaking : padded) += changes[token] > 0 ? 1 : 0;
  }
  return leaking > 0 ? padding / padded / (leak / leaking) : kInfinity;
}

std::vector<Layout> best_of(const std::vector<Placed>& layouts,
                            const std::vector<double>& changes) {
  std::vector<Layout> best;
  double most = kContrast;
  for (const auto& [layout, real] : layouts) {
    const double contrast = contrast_of(real, changes);
    if (contrast > most) best.clear();
    if (contrast >= most) best.push_back(layout);
    most = std::max(most, contrast);
  }
  return best;
}

}  // namespace

Measurement::Measurement(Trials& trials)
    : trials_(trials), masks_(trials.masks()), before_(trials.as_given()) {
  after_ = trials.with_other_padding(is_sequence_first()).value_or(before_);
}

// With `may_move`, a token is compared with the row that is most like it.
Measurement::Changes Measurement::changes(const Sketch& before, const Sketches& after,
                                          bool may_move) const {
  Changes found(rows_in(before), 1);
  const auto same_call = std::ranges::find(after, before.call, &Sketch::call);
  if (same_call == after.end() || same_call->rows.empty()) return found;
  may_move = may_move || rows_in(*same_call) != rows_in(before);
  const double rounding = trials_.rounding();
  for (Index token = 0; token < rows_in(before); ++token) {
    const float* old = row_of(before, token);
    const float* now = may_move ? nearest_to(old, *same_call) : row_of(*same_call, token);
    const double change = std::sqrt(squared_distance(old, now)) / (length_of(old) + length_of(now));
    found[token] = change > rounding ? change : 0;
  }
  return found;
}

// With the axes of a square mask mistaken, a change to some of its padding spreads further.
bool Measurement::is_sequence_first() {
  const auto is_square = [](const Mask& mask) { return mask.examples == mask.positions; };
  if (std::ranges::none_of(masks_.all(), is_square)) return false;
  const auto spread = [&](bool sequence_first) {
    const Sketches after = trials_.with_some_other_padding(sequence_first).value_or(before_);
    Index count = 0;
    for (const Sketch& before : before_) count += count_changed(changes(before, after));
    return count;
  };
  const Index if_batch_first = spread(false);
  return spread(true) < if_batch_first;
}

// An encoder's padding may leak into its decoder, whose tokens are real all the same.
std::set<Call> Measurement::calls_of_decoder() {
  std::set<Call> calls;
  if (std::ranges::count(masks_.all(), Mask::Stream::encoder, &Mask::stream) == 0) return calls;
  const Sketches after = trials_.with_other_target().value_or(before_);
  for (const Sketch& before : before_) {
    if (count_changed(changes(before, after)) > 0) calls.insert(before.call);
  }
  return calls;
}

// The share of changed tokens above which the model is taken to read its padding. If it ignores
// padding, only the padded tokens change. If it reads it, every token of a padded example does. The
// limit lies half way between those two shares.
double Measurement::most_padding() const {
  double most = 0;
  for (const Mask& mask : masks_.all()) {
    Index tokens = 0;
    for (auto row = mask.real.begin(); row != mask.real.end(); row += mask.positions) {
      const Index padded = std::count(row, row + mask.positions, false);
      tokens += padded > 0 ? padded + mask.positions : 0;
    }
    most = std::max(most, static_cast<double>(tokens) / static_cast<double>(2 * mask.real.size()));
  }
  return most;
}

std::vector<Match> Measurement::matches() {
  const std::set<Call> of_decoder = calls_of_decoder();
  std::optional<Sketches> unmasked;
  std::map<Shape, std::vector<Placed>> allowed;
  std::map<Shape, std::vector<Layout>> latest, latest_zeroed;
  bool reads_padding = false, gathers = false;
  std::vector<Match> matches;
  for (const Sketch& sketch : before_) {
    const Shape& shape = sketch.shape;
    if (!allowed.contains(shape)) allowed[shape] = masks_.layouts(shape);
    std::vector<Placed> layouts = allowed[shape];
    std::erase_if(layouts, [&](const Placed& each) {
      return of_decoder.contains(sketch.call) &&
             masks_.of(each.layout).stream == Mask::Stream::encoder;
    });
    std::vector<Placed> plain = layouts;
    std::erase_if(plain,
                  [&](const Placed& each) { return masks_.adds_tokens(each.layout, shape); });

    const Changes change = changes(sketch, after_);
    const Index changed = count_changed(change);
    std::vector<Layout> found = best_of(layouts, change);
    if (found.empty() && !plain.empty()) {
      // A model that zeroes its padding, as XLM does, shows it once the mask is gone.
      if (!unmasked) unmasked = trials_.without_masks();
      const Changes bare = changes(sketch, *unmasked);
      found = best_of(plain, bare);
      if (!found.empty()) {
        latest_zeroed[shape] = found;
      } else if (changed == 0 &&
                 count_changed(bare) == 0) {  // Another stream of this shape begins.
        latest[shape] = latest_zeroed[shape] = {};
      } else {  // The contrast fades with depth.
        found = (changed > 0 ? latest : latest_zeroed)[shape];
        std::erase_if(found, [&](const Layout& earlier) {
          return std::ranges::count(layouts, earlier, &Placed::layout) == 0;
        });
      }
    }
    const bool is_unexplained = found.empty() && changed > 0;
    if (!found.empty()) latest[shape] = found;
    if (is_unexplained && shape.size() == 1) gathers = true;
    if (is_unexplained && shape.size() > 1)
      reads_padding |=
          static_cast<double>(changed) > most_padding() * static_cast<double>(change.size());
    matches.push_back(is_unexplained ? Match() : found);
  }
  for (std::size_t call = 0; call < matches.size(); ++call) {
    if (matches[call] && !matches[call]->empty()) continue;
    if (reads_padding) {  // As Whisper does: its padding is input like any other.
      matches[call].emplace();
    } else if (gathers && before_[call].shape.size() == 1) {
      matches[call].reset();  // An expert that got no padding this time may get some the next.
    }
  }
  return matches;
}

std::optional<bool> Measurement::added_tokens_matter(const std::vector<Match>& matches) {
  std::map<Call, Flags> given, added;
  for (std::size_t place = 0; place < matches.size(); ++place) {
    const Sketch& sketch = before_[place];
    for (const Layout& layout : matches[place].value_or(std::vector<Layout>())) {
      if (layout.form != Layout::Form::start || !masks_.adds_tokens(layout, sketch.shape)) continue;
      Flags& without = given[sketch.call] =
          masks_.flags(layout, sketch.shape, false).value_or(Flags());
      Flags& with = added[sketch.call] = masks_.flags(layout, sketch.shape).value_or(Flags());
      for (std::size_t token = 0; token < with.size(); ++token)
        with[token] = with[token] && !without[token];
    }
  }
  if (added.empty()) return std::nullopt;
  const Sketches after = trials_.disturbed(added);
  for (const Sketch& sketch : before_) {
    const Changes change = changes(sketch, after);
    const Flags& real = given[sketch.call];
    for (std::size_t token = 0; token < real.size(); ++token) {
      if (real[token] && change[token] > 0) return true;
    }
  }
  return false;
}

std::optional<Flags> Measurement::unchanged(const Call& call, const Shape& shape) const {
  const auto before = std::ranges::find(before_, call, &Sketch::call);
  if (before == before_.end() || before->shape != shape) return std::nullopt;
  Flags real;
  for (const double change : changes(*before, after_, shape.size() == 1))
    real.push_back(change == 0);
  return real;
}

}  // namespace dyt::padding
