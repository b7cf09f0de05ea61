#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "command/reports.hpp"

namespace dyt::command {
namespace {

constexpr const char* kHead = R"(<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; margin: 2em auto; max-width: 75em; padding: 0 1em }
main { display: grid; gap: 1.5em; grid-template-columns: repeat(auto-fill, minmax(16em, 1fr)) }
figure { margin: 0 } figcaption { font-size: 13px; overflow-wrap: anywhere }
svg { background: #f6f7f9; fill: none; width: 100% } text { fill: #555; font-size: 10px }
.axes { stroke: #bbb } .fit { stroke: #d55e00; stroke-width: 1.5 }
.values { stroke: #0072b2; stroke-linecap: round; stroke-opacity: .5; stroke-width: 2.5 }
table { border-collapse: collapse; font-size: 13px; margin-top: 2em }
td, th { border-bottom: 1px solid #ddd; padding: .2em .6em; text-align: right }
td:first-child, th:first-child { text-align: left }
</style>
)";
constexpr double kHalfWidth = 140, kHalfHeight = 100;
constexpr int kSteps = 120;  // of a curve, on each side of 0

std::string escaped(const std::string& text) {
  std::string result;
  for (const char c : printable(text)) {
    result += std::string_view("&<>\"'").find(c) == std::string_view::npos
                  ? std::string(1, c)
                  : fmt::format("&#{};", int{c});
  }
  return result;
}

std::string figure_of(const onnx::NormCurve& norm) {
  double x_range = 1e-30, y_range = 1e-30;
  for (const auto& [x, y] : norm.points) {
    x_range = std::max<double>(x_range, std::abs(x));
    y_range = std::max<double>(y_range, std::abs(y));
  }
  const auto at = [&](double x, double y) {
    return fmt::format("{:.1f} {:.1f}", kHalfWidth * x / x_range, -kHalfHeight * y / y_range);
  };
  std::string dots, curve;
  for (const auto& [x, y] : norm.points) dots += "M" + at(x, y) + "h0";
  const onnx::SquashFit& fit = norm.fits[0];
  for (int step = -kSteps; step <= kSteps; ++step) {
    const double x = x_range * std::pow(1.0 * step / kSteps, 3);  // closer together where it bends
    curve +=
        (step == -kSteps ? "M" : "L") + at(x, fit.gain * std::tanh(fit.alpha * x) + fit.offset);
  }
  return fmt::format(
      R"(<figure><svg viewBox="-150 -110 300 220" role="img"><path class="axes" d="M-150 0H150M0 -110V110"/>
<path class="values" d="{}"/><path class="fit" d="{}"/>
<text x="146" y="13" text-anchor="end">{:.3g}</text><text x="-4" y="-97" text-anchor="end">{:.3g}</text></svg>
<figcaption><b>{}</b><br>{}, {}; alpha {:.3g}</figcaption></figure>
)",
      dots, curve, x_range, y_range, escaped(norm.name), norm.kind, norm.role, fit.alpha);
}

}  // namespace

std::string as_page(const onnx::Probe& probe, const std::string& title) {
  std::string page =
      kHead + fmt::format("<title>{0}</title><h1>The norms of {0}</h1>\n", escaped(title)) +
      "<p>Each plot shows a norm's output, before its weight and bias, against its input. "
      "The dots are values of a few tokens, and the line is the best tanh.</p>\n<main>\n";
  for (const onnx::NormCurve& norm : probe.norms) page += figure_of(norm);
  page += "</main>\n<table>\n";
  const Table table = table_of(probe);
  for (const auto& row : table.rows) {
    page += "<tr>";
    for (const std::string& cell : row)
      page += fmt::format("<{0}>{1}</{0}>", &row == table.rows.data() ? "th" : "td", escaped(cell));
    page += "</tr>\n";
  }
  page += "</table>\n<p>";
  for (const std::string& note : table.notes) page += escaped(note) + "<br>\n";
  return page + "</p></html>\n";
}

}  // namespace dyt::command
