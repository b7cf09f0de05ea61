// The probe's JSON has the keys of `dyt probe --json`, and a measure those of conversion.json.
#include <cmath>
#include <nlohmann/json.hpp>

#include "command/reports.hpp"

namespace dyt::command {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kVersion = 1;

// What is not finite becomes null. A node's name need not be UTF-8.
std::string dumped(const Json& json) {
  return json.dump(1, ' ', true, Json::error_handler_t::replace) + "\n";
}

Json reasons_of(const std::vector<onnx::Skipped>& norms) {
  Json reasons = Json::object();
  for (const auto& [name, reason] : norms) reasons[name] = reason;
  return reasons;
}

Json json_of(const onnx::NormCurve& norm) {
  Json fits, channels;
  for (const onnx::SquashFit& fit : norm.fits) {
    fits[fit.squash] = {{"alpha", fit.alpha}, {"gain", fit.gain},           {"offset", fit.offset},
                        {"error", fit.error}, {"saturated", fit.saturated}, {"bend", fit.bend}};
  }
  for (const auto& [channel, peak, rms] : norm.extreme_channels)
    channels.push_back({{"channel", channel}, {"peak", peak}, {"rms", rms}});
  const Json sigma{{"min", norm.sigma_min},
                   {"p05", norm.sigma_p05},
                   {"median", norm.sigma_median},
                   {"p95", norm.sigma_p95},
                   {"max", norm.sigma_max}};
  return {{"alpha", norm.fits[0].alpha},
          {"inverse_std", norm.std > 0 ? 1 / norm.std : 0},
          {"name", norm.name},
          {"kind", norm.kind},
          {"role", norm.role},
          {"width", norm.width},
          {"tokens", norm.tokens},
          {"std", norm.std},
          {"line_slope", norm.line_slope},
          {"line_offset", norm.line_offset},
          {"line_error", norm.line_error},
          {"fits", fits},
          {"sigma", sigma},
          {"extreme_channels", channels}};
}

Json json_of(const onnx::Quality& quality) {
  Json measures, stress;
  for (const onnx::Figure& figure : quality.measures) {
    const Json interval =
        std::isfinite(figure.high - figure.low) ? Json{figure.low, figure.high} : Json();
    measures[figure.name] = {{"mean", figure.mean},
                             {"interval", interval},
                             {"median", figure.median},
                             {"worst", figure.worst}};
  }
  for (const auto& [name, worst] : quality.stress_tests) stress[name] = worst;
  const Json figures{{"examples", quality.examples},
                     {"held_out", quality.is_held_out},
                     {"measure", quality.measures.at(0).name},
                     {"measures", measures}};
  return {{"version", kVersion}, {"task", quality.task},       {"output", quality.output},
          {"quality", figures},  {"verdict", quality.verdict}, {"reason", quality.reason},
          {"stress", stress}};
}

}  // namespace

std::string as_json(const onnx::Probe& probe) {
  Json norms;
  for (const onnx::NormCurve& norm : probe.norms) norms.push_back(json_of(norm));
  return dumped({{"version", kVersion}, {"norms", norms}, {"skipped", reasons_of(probe.skipped)}});
}

std::string as_json(const onnx::Quality& quality) { return dumped(json_of(quality)); }

std::string as_json(const onnx::Conversion& conversion) {
  Json json = json_of(conversion.quality);
  json["method"] = conversion.method;
  json["why_not_carrier"] =
      conversion.why_not_carrier.empty() ? Json() : Json(conversion.why_not_carrier);
  json["fitted_examples"] = conversion.fitted_examples;
  json["added_bytes"] = conversion.added_bytes;
  json["replaced"] = Json::object();
  for (const auto& [name, alpha] : conversion.replaced) json["replaced"][name] = {{"alpha", alpha}};
  json["kept"] = reasons_of(conversion.kept);
  return dumped(json);
}

}  // namespace dyt::command
