// How much of the user's data a command keeps from the fit.
#pragma once

#include <cstdint>

namespace dyt::measures {

// For the verdict.
inline constexpr std::int64_t kHeldOutOneIn = 3, kMostHeldOut = 256, kMostHeldOutPictures = 128;
// A language model's predictions are many, and its outputs large.
inline constexpr std::int64_t kHeldOutWindows = 32, kTokensAWindow = 128;
// Other long texts are slow to score, so past this many tokens, this many of them are enough.
inline constexpr std::int64_t kEnoughTokens = 16'384, kEnoughLongTexts = 100;
// Of the rest, to choose a method or the best step of a run by.
inline constexpr std::int64_t kValidationOneIn = 8, kMostValidated = 32, kValidationBatches = 4;

}  // namespace dyt::measures
