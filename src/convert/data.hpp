// How much data a fit takes, and the kinds of text that a language model's data is short of.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "convert/convert.hpp"

namespace dyt::converter {

// How many tokens are worth gathering for a fit of these streams.
Index tokens_wanted(const std::vector<graph::Stream>& streams, Method method);

// The most tokens that a fit holds in memory, for streams of this width.
Index most_tokens(Index width);

// One batch in this many makes up Batches::few.
Index stride_of_few(Index tokens, Index width);

// Whether it is a language model's, whose output depends on all its tokens alike.
bool is_running_text(const graph::Stream& stream);

// One batch of texts of the same length.
struct Texts {
  std::vector<std::int64_t> ids;
  Index length = 0;
  bool is_among_few = false;
};

// Long, odd and short texts, made of the user's `tokens` and of random ones. `longest` is the
// length of the user's texts, and `positions` the most that the model takes, or 0 if unknown.
std::vector<Texts> more_texts(std::span<const std::int64_t> tokens, Index longest, Index vocabulary,
                              Index positions);

}  // namespace dyt::converter
