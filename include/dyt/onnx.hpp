// Sees, replaces and checks the norms of an ONNX file. docs/guides/convert-an-onnx-file.md is the
// guide, and has the limits. Link the CMake target dyt::onnx.
//
// Bad input throws a std::exception whose message names the file, the node or the input. No file
// is then left half-written. Call these from one thread at a time.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#pragma GCC visibility push(default)
namespace dyt::onnx {

// A folder with NAME.npy for each input of the model, with the examples on the first axis; or with
// pictures, whose values from 0 to 1 become (value - mean) / std.
struct Data {
  std::filesystem::path folder;
  std::vector<float> mean = {};  // one value, or one for each colour
  std::vector<float> std = {};
  int size = 0;  // of a picture's side, if the model leaves it open
};

// Given the name of a step, and the share of it that is done.
using Progress = std::function<void(std::string_view, double)>;

// A norm that is not measured or not replaced.
struct Skipped {
  std::string name;
  std::string reason;
};

// The least-squares gain * squash(alpha * x) + offset.
struct SquashFit {
  std::string squash;
  double alpha = 0;
  double gain = 0;
  double offset = 0;
  double error = 0;      // as a share of the output's variance
  double saturated = 0;  // the share of elements with |alpha * x| > 2
  double bend = 0;       // the share of the curve's variance that no straight line explains
};

// One norm's output, before its weight and bias, against its input.
struct NormCurve {
  struct Channel {
    std::int64_t channel = 0;
    double peak = 0;
    double rms = 0;
  };
  struct Point {
    float x = 0;
    float y = 0;
  };

  std::string name;
  std::string kind;  // layernorm or rmsnorm
  std::string role;
  std::int64_t width = 0;
  std::int64_t tokens = 0;
  double std = 0;  // of the input
  double line_slope = 0, line_offset = 0, line_error = 0;
  std::vector<SquashFit> fits;  // tanh is first
  double sigma_min = 0, sigma_p05 = 0, sigma_median = 0, sigma_p95 = 0, sigma_max = 0;
  std::vector<Channel> extreme_channels;
  std::vector<Point> points;  // a sample to draw
};

struct Probe {
  std::vector<NormCurve> norms;  // in the order in which they run
  std::vector<Skipped> skipped;
};

Probe probe(const std::filesystem::path& model, const Data& data, const Progress& progress = {});

// What a model's users read from its output, which decides the measures.
enum class Task : std::uint8_t { language, classes, score, span, embedding, values };

// What is not defined is NaN.
struct Figure {
  std::string name;
  std::string title;
  double mean = 0;
  double low = 0, high = 0;      // the 95% interval of the mean
  double median = 0, worst = 0;  // of the examples
};

struct Quality {
  struct StressTest {
    std::string name;
    double worst = 0;  // its worst example's value of `stress_measure`
  };

  std::string task;
  std::string output;  // the one that was scored
  std::int64_t examples = 0;
  bool is_held_out = false;      // They are the part of the data that the fit did not see.
  std::vector<Figure> measures;  // The task's own is first.
  std::string stress_measure;
  std::vector<StressTest> stress_tests;
  std::string verdict;  // close, fair, poor or undecided
  std::string reason;
};

enum class Method : std::uint8_t { automatic, curve, carrier };
enum class Dtype : std::uint8_t { float32, bfloat16, float16 };

struct Options {
  Method method = Method::automatic;
  std::vector<std::string> keep = {};         // norms to leave: names, patterns, roles or kinds
  std::optional<Dtype> dtype = std::nullopt;  // to tune a carried scale for; the file is float32
  std::optional<Task> task = std::nullopt;    // By default the file's output tells.
  bool overwrite = false;
  Progress progress = {};
};

struct Conversion {
  struct Layer {
    std::string name;
    float alpha = 0;
  };

  std::string method;           // curve or carrier
  std::string why_not_carrier;  // if the automatic method took curves
  std::vector<Layer> replaced;
  std::vector<Skipped> kept;
  std::int64_t fitted_examples = 0;
  std::int64_t added_bytes = 0;
  Quality quality;
};

// The file is written whatever the verdict.
Conversion convert(const std::filesystem::path& model, const Data& data,
                   const std::filesystem::path& output, const Options& options = {});

// How close `other` is to `original`. Either may be quantised, or in float16.
Quality compare(const std::filesystem::path& original, const std::filesystem::path& other,
                const Data& data, std::optional<Task> task = std::nullopt,
                const Progress& progress = {});

}  // namespace dyt::onnx
#pragma GCC visibility pop
