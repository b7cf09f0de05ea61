#include "convert/data.hpp"

#include <algorithm>
#include <array>
#include <random>

namespace dyt::converter {
namespace {

// For each channel of the stream, in which a feed-forward block has about four neurons.
constexpr Index kTokensForOffsets = 6;
constexpr Index kTokensForRefits = 48;
// In all. Curves leave larger errors, so their refits gain from more than a narrow stream needs.
constexpr Index kTokensForCurves = 2048;
constexpr Index kTokensForRefittedCurves = 40'000;
constexpr Index kNarrowestTrained = 256;  // Anything narrower is a toy, and should be quick.

// The fit holds about 16 values for each channel of each token, which this keeps to 1.1 GB. But a
// wide model needs some tokens for each channel, whatever they take.
constexpr Index kMostValues = 17'000'000;
constexpr Index kFewestTokensAChannel = 8;
constexpr Index kFewTokens = 4096;

// A kind of added text. One of its tokens is added for each `share` of the user's.
struct TextKind {
  Index length;
  Index share;
};
constexpr TextKind kLong{2048, 4};
constexpr TextKind kOdd{32, 24};
constexpr std::array<TextKind, 3> kShort{{{1, 24}, {4, 12}, {12, 12}}};
constexpr Index kLoneTokensAmongFew = 32;
constexpr Index kTokensABatch = 1024;

// The first `few` rows are a batch of their own.
void add_batches(std::vector<Texts>& batches, const Texts& all, Index few) {
  const Index rows = std::ssize(all.ids) / all.length;
  for (Index first = 0; first < rows;) {
    const Index size = first < few ? few : std::max<Index>(kTokensABatch / all.length, 1);
    const Index end = std::min(first + size, rows);
    const auto ids = all.ids.begin();
    batches.push_back(
        {{ids + first * all.length, ids + end * all.length}, all.length, first < few});
    first = end;
  }
}

}  // namespace

Index tokens_wanted(const std::vector<graph::Stream>& streams, Method method) {
  if (method == Method::carrier && streams.size() == 1 && !is_likely_to_drift(streams[0])) {
    return kTokensForOffsets * streams[0].width;
  }
  Index width = 0;
  for (const graph::Stream& stream : streams) width = std::max(width, stream.width);
  const bool takes_more = method == Method::curve && width >= kNarrowestTrained;
  return std::max(kTokensForRefits * width,
                  takes_more ? kTokensForRefittedCurves : kTokensForCurves);
}

Index most_tokens(Index width) {
  return std::max(kMostValues / width, kFewestTokensAChannel * width);
}

Index stride_of_few(Index tokens, Index width) {
  return std::max<Index>(tokens - 1, 0) / std::max(kFewTokens, 4 * width) + 1;
}

bool is_running_text(const graph::Stream& stream) {
  return !stream.tables.empty() && !stream.is_post_norm;
}

std::vector<Texts> more_texts(std::span<const std::int64_t> tokens, Index longest, Index vocabulary,
                              Index positions) {
  if (tokens.empty() || longest < 1 || vocabulary < 1) return {};
  std::mt19937_64 random(0);
  const auto any_token = [&] { return static_cast<std::int64_t>(random() % vocabulary); };
  const auto windows = [&](TextKind kind, Index most) {
    Texts texts{{}, std::min(kind.length, most)};
    const Index rows = std::max<Index>(std::ssize(tokens) / (kind.share * texts.length), 2);
    for (Index row = 0; row < rows; ++row) {
      const std::size_t start = random() % tokens.size();
      for (Index i = 0; i < texts.length; ++i) {
        texts.ids.push_back(tokens[(start + i) % tokens.size()]);
      }
    }
    return texts;
  };
  std::vector<Texts> batches;

  // A position that the fit never saw gets the wrong offset.
  if (longest < std::min(positions, kLong.length))
    add_batches(batches, windows(kLong, positions), 1);

  // Rare tokens and repeats, on which the fit would otherwise be a guess.
  Texts odd = windows(kOdd, longest);
  for (Index i = 0; i < std::ssize(odd.ids); ++i) {
    const Index row = i / odd.length;
    const Index period = row / 2 % 4 + 1;
    odd.ids[i] = row % 2 == 0 ? any_token() : odd.ids[row * odd.length + i % odd.length % period];
  }
  add_batches(batches, odd, 0);

  // A text's first tokens are unlike the rest, and each text has only a few.
  for (const TextKind kind : kShort) {
    Texts texts = windows(kind, longest);
    for (Index i = 0; i < std::ssize(texts.ids); i += 2 * texts.length) texts.ids[i] = any_token();
    add_batches(batches, texts, kind.length == 1 ? kLoneTokensAmongFew : 0);
  }
  return batches;
}

}  // namespace dyt::converter
