// Says whether a converted model can stand in for its original, as far as the examples show.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "measures/comparison.hpp"

namespace dyt::measures {

enum class Verdict { close, fair, poor, undecided };

constexpr std::string_view name_of(Verdict verdict) {
  return std::array{"close", "fair", "poor", "undecided"}.at(static_cast<std::size_t>(verdict));
}

// Inputs beside the held-out examples, on which a model must not run away.
struct StressTest {
  std::string name;
  const Comparison* comparison = nullptr;
  // False if no user would give it, as with random tokens. A runaway then only rules out close.
  // NaN is poor on any input.
  bool is_ordinary = true;
};

// Examples that stand for one use of the model, such as those with one of its prompts.
struct Use {
  std::string name;
  std::vector<double> subset;
};

struct Evidence {
  // Why the examples cannot speak for the user's task. They can then only show failure.
  std::optional<std::string> doubt;
  std::vector<StressTest> stress_tests;
  std::vector<Use> uses;
};

struct Finding {
  Verdict verdict = Verdict::undecided;
  std::string reason;  // a clause that can follow "because"
};

// Close, fair and poor must hold for the whole interval of a measure, and not just for its mean.
Finding judge(const Comparison& comparison, const Evidence& evidence = {});

// The measure in which one input can run away, with its limits. Nothing before any example.
std::optional<Limits> runaway_limits(const Comparison& comparison);

// Whether the mean of every measure that decides is within its limit for fair.
bool is_fair_on_average(const Comparison& comparison);

}  // namespace dyt::measures
