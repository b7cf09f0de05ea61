#include "onnx/scoring.hpp"

#include <algorithm>
#include <deque>
#include <random>

#include "measures/held_out.hpp"
#include "measures/verdict.hpp"
#include "onnx/algebra.hpp"
#include "onnx/refusal.hpp"

namespace dyt::onnx {
namespace {

using converter::Texts;
using measures::Comparison;

struct StressCase {
  std::string name;
  Texts texts;
  bool is_ordinary = true;
};

// Those of a language model's stress tests that need no tokenizer.
std::vector<StressCase> stress_cases(const Examples& examples, const std::vector<Index>& held_out,
                                     Index vocabulary, Index positions) {
  constexpr Index usual = 48, lone_tokens = 256, most = 2048;
  const Index length = std::min(usual, examples.length());
  std::mt19937_64 random(1);
  const auto anything = [&](Index rows, Index size) {
    Texts texts{std::vector<std::int64_t>(rows * size), size};
    std::ranges::generate(texts.ids, [&] { return random() % vocabulary; });
    return texts;
  };
  std::vector<std::int64_t> prose;
  for (const Index example : held_out)
    std::ranges::copy(examples.ids_of(example), std::back_inserter(prose));
  const auto repeated = [&](Texts& texts, std::size_t period) {
    for (Index i = 0; i < texts.length; ++i)
      texts.ids.push_back(prose[i % std::min(period, prose.size())]);
  };
  Texts repeats{{}, length}, longest{{}, std::min(std::max(positions, examples.length()), most)};
  repeated(repeats, 1);
  repeated(repeats, 3);
  repeated(longest, most);
  return {{"rare tokens", anything(2, length), false},
          {"repeats", repeats, false},
          {"one token", anything(lone_tokens, 1)},
          {fmt::format("{} tokens", longest.length), longest}};
}

std::vector<Figure> figures_of(const Comparison& comparison) {
  std::vector<Figure> figures;
  for (const measures::Measure measure : comparison.measures()) {
    const auto [mean, interval, median, worst] = comparison.summary(measure);
    figures.push_back({std::string(about(measure).name), std::string(about(measure).title), mean,
                       interval.low, interval.high, median, worst});
  }
  return figures;
}

}  // namespace

Scorer::Scorer(const Network& original, const Examples& examples, std::optional<Task> task,
               bool as_deployed)
    : examples_(examples),
      as_deployed_(as_deployed),
      all_outputs_(original.output_names()),
      reading_(original, examples, task),
      original_(open(original)),
      pool_(thread_count()) {
  const Batch batch = examples.batches({examples.all()[0]}, kScoredTokens)[0]();
  reading_.settle(original_.program.run(batch.inputs), batch);
}

// Another file's output goes by its name, or else by its place.
Scorer::Model Scorer::open(const Network& network) const {
  const Names own = network.output_names();
  Names outputs;
  for (const std::string& name : reading_.outputs()) {
    const std::size_t place = std::ranges::find(all_outputs_, name) - all_outputs_.begin();
    const bool has_name = std::ranges::count(own, name) > 0;
    if (!has_name && own.size() != all_outputs_.size())
      refuse("the second model has no output {}", name);
    outputs.push_back(has_name ? name : own[place]);
  }
  return {as_deployed_ ? Program::as_deployed(network, outputs) : Program::whole(network, outputs),
          outputs};
}

Comparison Scorer::compare(const Network& other, const std::vector<LazyBatch>& batches) {
  Model model = open(other);
  return compare(model, batches, {});
}

Comparison Scorer::compare(Model& other, const std::vector<LazyBatch>& batches,
                           const Progress& progress) {
  Comparison comparison(reading_.kind());
  for (std::size_t done = 0; done < batches.size(); ++done) {
    const Batch batch = batches[done]();
    const Values wanted = original_.program.run(batch.inputs),
                 found = other.program.run(batch.inputs);
    for (std::size_t i = 0; i < other.outputs.size(); ++i) {
      const Shape &ours = found.at(other.outputs[i]).shape,
                  &theirs = wanted.at(original_.outputs[i]).shape;
      if (ours != theirs) {
        refuse("the output {} has the shape ({}) in one model, and ({}) in the other",
               other.outputs[i], fmt::join(theirs, ", "), fmt::join(ours, ", "));
      }
    }
    const Answer theirs = reading_.answer(wanted, original_.outputs, batch);
    const Answer ours = reading_.answer(found, other.outputs, batch);
    const Shape& shape = theirs.values.shape;
    const std::span<const bool> scored(theirs.scored.get(), shape[0] * shape[1]);
    comparison.add({ours.values.as<float>(), theirs.values.as<float>(), scored, shape[0], shape[1],
                    shape[2], theirs.targets},
                   pool_.executor());
    if (progress)
      progress("Measuring", static_cast<double>(done + 1) / static_cast<double>(batches.size()));
  }
  return comparison;
}

std::vector<Index> Scorer::enough_of(std::vector<Index> examples) const {
  using namespace measures;
  const bool is_language = reading_.task() == Task::language;
  const Index texts = is_language ? kHeldOutWindows : kEnoughLongTexts;
  Index missing = is_language ? kHeldOutWindows * kTokensAWindow : kEnoughTokens;
  for (Index i = 0; i < std::ssize(examples) && !examples_.ids_input().empty(); ++i) {
    missing -= std::ssize(examples_.ids_of(examples[i]));
    if (missing <= 0 && i + 1 >= texts) examples.resize(i + 1);
  }
  return examples;
}

Quality Scorer::judge(const Network& other, const std::vector<Index>& examples, Index positions,
                      const Progress& progress) {
  Model model = open(other);
  const Comparison comparison =
      compare(model, examples_.batches(examples, kScoredTokens), progress);
  Quality quality;
  quality.task = reading_.task_name();
  quality.output = fmt::format("{}", fmt::join(reading_.outputs(), ", "));
  quality.examples = comparison.examples();
  quality.measures = figures_of(comparison);

  measures::Evidence evidence;
  if (reading_.is_guessed())
    evidence.doubt = "the output " + quality.output +
                     " does not show what it is used for, and no --task was given";
  std::deque<Comparison> tests;
  if (reading_.task() == Task::language && examples_.are_plain_texts()) {
    for (const StressCase& each :
         stress_cases(examples_, examples, reading_.features(), positions)) {
      const Comparison& test =
          tests.emplace_back(compare(model, examples_.batches(each.texts), {}));
      const measures::Measure measure = measures::runaway_limits(test).value().measure;
      evidence.stress_tests.push_back({each.name, &test, each.is_ordinary});
      quality.stress_measure = about(measure).title;
      quality.stress_tests.push_back({each.name, test.worst(measure)});
    }
  }
  const measures::Finding finding = measures::judge(comparison, evidence);
  quality.verdict = measures::name_of(finding.verdict);
  quality.reason = finding.reason;
  return quality;
}

}  // namespace dyt::onnx
