// `convert` and `compare` of dyt/onnx.hpp.
#include <fnmatch.h>

#include <algorithm>
#include <array>

#include "convert/choice.hpp"
#include "dyt/onnx.hpp"
#include "dyt/recipe.h"
#include "measures/held_out.hpp"
#include "onnx/algebra.hpp"
#include "onnx/front_end.hpp"
#include "onnx/output_file.hpp"
#include "onnx/scoring.hpp"

namespace dyt::onnx {
namespace {

using converter::Unsuitable;

// The keys of the file's metadata.
constexpr const char* kVersionKey = "dyt.version";
constexpr const char* kDataKey = "dyt.data";
constexpr const char* kVersion = "1";
constexpr Index kMostBatches = 1 << 20, kBatchesForCurvesAlone = 32;

bool is_role_or_kind(const std::string& word) {
  for (dyt_role role = 0; dyt_role_name(role) != nullptr; ++role) {
    if (word == dyt_role_name(role)) return true;
  }
  return word == "layernorm" || word == "rmsnorm";
}

// A pattern also covers all that lies under what it matches.
bool covers(const std::string& pattern, const std::string& name) {
  return pattern == name || std::ranges::any_of(std::array{"", ".*", "/*"}, [&](const char* below) {
           return fnmatch((pattern + below).c_str(), name.c_str(), FNM_NOESCAPE) == 0;
         });
}

void mark_kept(std::vector<NormSite>& norms, const Names& patterns) {
  for (const std::string& word : patterns) {
    const bool is_group = is_role_or_kind(word);
    bool matches_any = false;
    for (NormSite& site : norms) {
      if (is_group ? word == site.role || word == site.kind()
                   : covers(word, site.name) || covers(word, site.node)) {
        site.norm.is_kept = matches_any = true;
      }
    }
    if (!is_group && !matches_any) {
      refuse("--keep {} is no role or kind, and matches no norm's name; dyt-onnx probe lists them",
             word);
    }
  }
  if (std::ranges::all_of(norms, [](const NormSite& site) { return site.norm.is_kept; })) {
    refuse("there is nothing to convert: every norm is kept");
  }
}

class Fitter {
 public:
  Fitter(const Subject& subject, const Split& split, const Options& options)
      : subject_(subject), split_(split), options_(options) {}

  Converted carrier() {
    return run({.method = converter::Method::carrier}, "Fitting the carrier", kMostBatches);
  }

  Converted curves() {
    try {
      return run({}, "Fitting curves", kMostBatches);
    } catch (const Unsuitable&) {
      return curves_alone(kBatchesForCurvesAlone);
    }
  }

  Converted curves_alone(Index batches) {
    return run({.uses_streams = false}, "Fitting curves alone", batches);
  }

 private:
  Converted run(converter::Options chosen, std::string_view step, Index most_batches) {
    const auto is_replaced = [](const NormSite& site) { return !site.norm.is_kept; };
    const auto total =
        static_cast<double>(std::ranges::count_if(subject_.norms.found, is_replaced));
    if (options_.progress) {
      chosen.progress = [&](Index done) {
        options_.progress(step, static_cast<double>(done) / total);
      };
      chosen.progress(0);
    }
    if (options_.dtype) {
      chosen.dtype = std::array{DYT_FLOAT32, DYT_BFLOAT16, DYT_FLOAT16}.at(
          static_cast<std::size_t>(*options_.dtype));
    }
    return fit(subject_, split_.fitted, chosen, algebra_, most_batches);
  }

  const Subject& subject_;
  const Split& split_;
  const Options& options_;
  Blas algebra_;
};

// Notes in `result` which method it took, and why.
Converted by_best_method(Fitter& fitter, Scorer& scorer, std::vector<LazyBatch> validation,
                         Method method, Conversion& result) {
  result.method = "curve";
  if (method == Method::curve) return fitter.curves();
  Converted carrier;
  try {
    carrier = fitter.carrier();
  } catch (const Unsuitable& reason) {
    if (method == Method::carrier) {
      refuse("--method carrier cannot convert this model: {}. --method curve takes any",
             reason.what());
    }
    result.why_not_carrier = reason.what();
    return fitter.curves();
  }
  validation.resize(std::min<std::size_t>(validation.size(), measures::kValidationBatches));
  const auto distance = [&](const Converted& each) {
    return scorer.compare(each.network, validation).total_distance();
  };
  Converted curves;
  if (method == Method::carrier ||
      converter::prefers_carrier(
          scorer.compare(carrier.network, validation).distances(),
          [&] { return distance(fitter.curves_alone(converter::kBatchesForRoughCurves)); },
          [&] { return distance(curves = fitter.curves()); })) {
    result.method = "carrier";
    return carrier;
  }
  result.why_not_carrier = "curves came closer to the original";
  return curves;
}

void set_note(Network& network, const std::string& key, const std::string& value) {
  auto& notes = *network.header.mutable_metadata_props();
  const auto found =
      std::ranges::find_if(notes, [&](const auto& each) { return each.key() == key; });
  auto& note = found == notes.end() ? *notes.Add() : *found;
  note.set_key(key);
  note.set_value(value);
}

}  // namespace

Conversion convert(const fs::path& model, const Data& data, const fs::path& output,
                   const Options& options) {
  check_output(output, options.overwrite, {model});
  Subject subject(model, data);
  check_output(output, options.overwrite, subject.file.parts);
  check_output(output, options.overwrite, subject.examples.files());
  mark_kept(subject.norms.found, options.keep);
  const Split split = subject.examples.split();
  Scorer scorer(subject.file.network, subject.examples, options.task, false);
  subject.is_read_at_first_token = scorer.reading().reads_first_token();

  Conversion result;
  Fitter fitter(subject, split, options);
  Converted converted =
      by_best_method(fitter, scorer, subject.examples.batches(split.validation, kScoredTokens),
                     options.method, result);
  result.fitted_examples = converted.fitted_examples;
  for (const NormSite& site : subject.norms.found) {
    if (const auto layer = converted.layers.find(site.norm.module);
        layer != converted.layers.end()) {
      result.replaced.push_back({site.name, layer->second.alpha});
    } else {
      result.kept.push_back(
          {site.name, site.norm.is_kept ? "you asked to keep it" : "no two tokens reach it"});
    }
  }
  std::ranges::copy(subject.norms.skipped, std::back_inserter(result.kept));

  result.quality = scorer.judge(converted.network, scorer.enough_of(split.held_out),
                                position_limit(subject), options.progress);
  result.quality.is_held_out = true;
  set_note(converted.network, kVersionKey, kVersion);
  set_note(converted.network, kDataKey, subject.examples.fingerprint());
  set_note(converted.network, "dyt.method", result.method);
  set_note(converted.network, "dyt.verdict", result.quality.verdict);
  check_output(output, options.overwrite, {});  // Another run may have finished meanwhile.
  result.added_bytes = save(converted.network, output) - subject.file.bytes;
  return result;
}

Quality compare(const fs::path& original, const fs::path& other, const Data& data,
                std::optional<Task> task, const Progress& progress) {
  const File first = load(original), second = load(other);
  const Examples examples({&first.network, &second.network}, data);
  const auto is_this_data = [&](const auto& note) {
    return note.key() == kDataKey && note.value() == examples.fingerprint();
  };
  const bool was_fitted =
      std::ranges::any_of(first.network.header.metadata_props(), is_this_data) ||
      std::ranges::any_of(second.network.header.metadata_props(), is_this_data);
  Quality quality =
      Scorer(first.network, examples, task, true)
          .judge(second.network, was_fitted ? examples.split().held_out : examples.all(), 0,
                 progress);
  quality.is_held_out = was_fitted;
  return quality;
}

}  // namespace dyt::onnx
