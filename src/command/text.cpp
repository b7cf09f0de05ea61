#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "command/reports.hpp"

namespace dyt::command {
namespace {

using Row = std::vector<std::string>;

std::string number(double value) {
  if (!std::isfinite(value)) return "undefined";
  return std::abs(value) < 1000 ? fmt::format("{:.3f}", value) : fmt::format("{:.1e}", value);
}

std::string lines(const Row& all) {
  std::string text;
  for (const std::string& line : all) text += printable(line) + "\n";
  return text;
}

std::string as_text(Table table) {
  std::vector<std::size_t> widths(table.rows[0].size());
  for (Row& row : table.rows) {
    for (std::size_t i = 0; i < row.size(); ++i)
      widths[i] = std::max(widths[i], (row[i] = printable(row[i])).size());
  }
  std::string text;
  for (const Row& row : table.rows) {
    text += fmt::format("{:<{}}", row[0], widths[0]);
    for (std::size_t i = 1; i < row.size(); ++i) text += fmt::format("  {:>{}}", row[i], widths[i]);
    text += "\n";
  }
  return text + lines(table.notes);
}

std::string tables_of(const onnx::Quality& quality) {
  Table table{
      {{fmt::format("{} {}examples", quality.examples, quality.is_held_out ? "held-out " : ""),
        "value"}},
      {fmt::format("Scored on {}, for the task {}.", quality.output, quality.task)}};
  for (const onnx::Figure& figure : quality.measures) {
    table.rows.push_back({figure.title + ", mean", number(figure.mean)});
    if (&figure != quality.measures.data()) continue;
    const bool is_known = std::isfinite(figure.high - figure.low);
    table.rows.push_back(
        {"  its 95% interval",
         is_known ? number(figure.low) + " to " + number(figure.high) : "unknown"});
    if (std::isfinite(figure.worst))
      table.rows.push_back({"  the worst example", number(figure.worst)});
  }
  Table stress{{{"stress tests, at their worst", quality.stress_measure}}, {}};
  for (const auto& [name, worst] : quality.stress_tests)
    stress.rows.push_back({name, number(worst)});
  return as_text(table) + "\n" + (quality.stress_tests.empty() ? "" : as_text(stress) + "\n");
}

std::string verdict_of(const onnx::Quality& quality) {
  const char* meaning =
      "Test the model on your own task before you rely on it. More data may settle the verdict.";
  if (quality.verdict == "close") meaning = "On such data the model can stand in for the original.";
  if (quality.verdict == "fair") meaning = "The model is near the original, but not equal to it.";
  if (quality.verdict == "poor") meaning = "A POOR model is not a substitute for its original.";
  return lines({fmt::format("The verdict is {}: {}.", quality.verdict, quality.reason), meaning});
}

}  // namespace

std::string printable(const std::string& text) {
  // fmt's debug form escapes all that cannot be printed, but also quotes and backslashes.
  const std::string quoted = fmt::format("{:?}", text);
  std::string plain;
  for (std::size_t i = 1; i + 1 < quoted.size(); ++i) {
    if (quoted[i] == '\\' && (quoted[i + 1] == '\\' || quoted[i + 1] == '"')) ++i;
    plain += quoted[i];
  }
  return plain;
}

Table table_of(const onnx::Probe& probe) {
  Table table{
      {{"norm", "alpha", "1/std", "line"}},
      {"",
       "alpha: of the fitted tanh. line, tanh, ...: each fit's error, as a share of the variance.",
       "bend: 0 for a straight line, up to 1. sat.: the share of inputs with |alpha * x| > 2.",
       "sigma: 5th percentile/95th/largest over tokens, in medians. channels: the most extreme."}};
  for (const onnx::SquashFit& fit : probe.norms[0].fits) table.rows[0].push_back(fit.squash);
  table.rows[0].insert(table.rows[0].end(), {"bend", "sat.", "sigma", "channels"});
  for (const onnx::NormCurve& norm : probe.norms) {
    const onnx::SquashFit& tanh = norm.fits[0];
    Row row{norm.name, fmt::format("{:.3g}", tanh.alpha),
            fmt::format("{:.3g}", norm.std > 0 ? 1 / norm.std : 0), number(norm.line_error)};
    for (const onnx::SquashFit& fit : norm.fits) row.push_back(number(fit.error));
    const double median = norm.sigma_median > 0 ? norm.sigma_median : 1;
    std::vector<std::int64_t> channels;
    for (const auto& extreme : norm.extreme_channels) channels.push_back(extreme.channel);
    channels.resize(std::min<std::size_t>(channels.size(), 3));
    row.insert(row.end(), {number(tanh.bend), fmt::format("{:.2f}%", 100 * tanh.saturated),
                           fmt::format("{:.3g}/{:.3g}/{:.3g}", norm.sigma_p05 / median,
                                       norm.sigma_p95 / median, norm.sigma_max / median),
                           fmt::format("{}", fmt::join(channels, ","))});
    table.rows.push_back(std::move(row));
  }
  for (const auto& [name, reason] : probe.skipped)
    table.notes.push_back(fmt::format("No curve for {}: {}.", name, reason));
  return table;
}

std::string as_text(const onnx::Probe& probe) { return as_text(table_of(probe)); }

std::string as_text(const onnx::Quality& quality) {
  return tables_of(quality) + verdict_of(quality);
}

std::string as_text(const onnx::Conversion& conversion) {
  Row made{fmt::format("Replaced {} norms with DyT, by the method {}, on {} examples.",
                       conversion.replaced.size(), conversion.method, conversion.fitted_examples)};
  if (!conversion.why_not_carrier.empty())
    made.push_back("The carrier was not taken: " + conversion.why_not_carrier + ".");
  for (const auto& [name, reason] : conversion.kept)
    made.push_back(fmt::format("Left {}: {}.", name, reason));
  return tables_of(conversion.quality) + lines(made) + verdict_of(conversion.quality);
}

}  // namespace dyt::command
