// dyt-onnx: its options, and what it prints. The work is the library's, in dyt/onnx.hpp.
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <iostream>

#include "command/reports.hpp"
#include "onnx/output_file.hpp"

namespace dyt::command {
namespace {

namespace fs = std::filesystem;
using onnx::Task;

// As in the command `dyt`.
constexpr int kFailed = 1, kWrongUsage = 2, kPoor = 3;

struct Arguments {
  fs::path model, other, output;
  onnx::Data data;
  onnx::Options options;
  bool wants_json = false;
};

// On a terminal one line is redrawn. A log gets a line for each quarter.
onnx::Progress progress_to_stderr() {
  return [last = std::string()](std::string_view step, double share) mutable {
    const bool is_terminal = isatty(STDERR_FILENO) != 0;
    const int grain = is_terminal ? 1 : 25;
    const std::string line =
        fmt::format("{}: {}%", step, static_cast<int>(100 * share) / grain * grain);
    if (line != std::exchange(last, line))
      std::cerr << line << (is_terminal ? "\033[K" : "")
                << (is_terminal && share < 1 ? '\r' : '\n');
  };
}

template <class Value, class Target>
void add_choice(CLI::App& app, const std::string& name, Target& target,
                const std::map<std::string, Value>& values, const std::string& help) {
  app.add_option_function<std::string>(
         name, [&target, values](const std::string& word) { target = values.at(word); }, help)
      ->check(CLI::IsMember(values));
}

CLI::App& add_command(CLI::App& app, const std::string& name, const std::string& help,
                      Arguments& given) {
  CLI::App& command = *app.add_subcommand(name, help);
  command.add_option("MODEL", given.model, "An ONNX file")->required();
  command
      .add_option("--data", given.data.folder,
                  "A folder with NAME.npy for each input, or with pictures")
      ->required();
  command.add_option("--mean", given.data.mean, "For pictures from 0 to 1: one value, or R,G,B")
      ->delimiter(',')
      ->expected(1, 3);
  command.add_option("--std", given.data.std, "Likewise, what they are then divided by")
      ->delimiter(',')
      ->expected(1, 3);
  command.add_option("--size", given.data.size, "A picture's side, if the model leaves it open")
      ->check(CLI::PositiveNumber);
  command.add_flag("--json", given.wants_json, "Print the result as JSON");
  if (name != "probe") {
    add_choice<Task>(command, "--task", given.options.task,
                     {{"language", Task::language},
                      {"classes", Task::classes},
                      {"score", Task::score},
                      {"span", Task::span},
                      {"embedding", Task::embedding},
                      {"values", Task::values}},
                     "What is read from the output. By default the file tells");
  }
  if (name != "compare")
    command.add_flag("--overwrite", given.options.overwrite, "Replace an output that exists");
  return command;
}

void add_commands(CLI::App& app, Arguments& given) {
  add_command(app, "probe", "Show the curve of each norm, and how well each squash fits it", given)
      .add_option("-o,--output", given.output,
                  "A page NAME.html, or a folder for report.html and probe.json");

  CLI::App& convert =
      add_command(app, "convert",
                  "Replace the norms with DyT, and score the result on held-out examples", given);
  convert.add_option("-o,--output", given.output, "The ONNX file to write")->required();
  using onnx::Dtype, onnx::Method;
  add_choice<Method>(
      convert, "--method", given.options.method,
      {{"auto", Method::automatic}, {"curve", Method::curve}, {"carrier", Method::carrier}},
      "carrier loses less. curve takes any model. auto takes the closer");
  convert
      .add_option("--keep", given.options.keep,
                  "Leave these norms: a name, a pattern or a role. May be repeated")
      ->allow_extra_args(false);
  add_choice<Dtype>(
      convert, "--dtype", given.options.dtype,
      {{"float32", Dtype::float32}, {"float16", Dtype::float16}, {"bfloat16", Dtype::bfloat16}},
      "The type to tune a carrier for. By default it suits all three. The file is float32");

  add_command(app, "compare", "Score a second file against the first, on the same data", given)
      .add_option("OTHER", given.other, "The file to score")
      ->required();
}

void print(const auto& result, const Arguments& given) {
  std::cout << (given.wants_json ? as_json(result) : as_text(result));
}

int probe(const Arguments& given) {
  const bool is_folder = given.output.extension() != ".html";
  const fs::path page = is_folder ? given.output / "report.html" : given.output;
  const fs::path record = given.output / "probe.json";
  if (!given.output.empty()) {
    onnx::check_output(page, given.options.overwrite, {given.model});
    if (is_folder) onnx::check_output(record, given.options.overwrite, {given.model});
  }
  const onnx::Probe result = onnx::probe(given.model, given.data, given.options.progress);
  if (!given.output.empty()) {
    onnx::write_whole(page,
                      [&](std::ostream& file) { file << as_page(result, given.model.filename()); });
    if (is_folder) onnx::write_whole(record, [&](std::ostream& file) { file << as_json(result); });
  }
  print(result, given);
  std::cerr << (given.output.empty() ? "Pass -o DIR for the figures."
                                     : "The report is " + printable(page))
            << '\n';
  return 0;
}

int run(int count, char** words) {
  CLI::App app(
      "See, replace and check the norms of an ONNX model. Exit status 3 means a poor result.",
      "dyt-onnx");
  app.set_version_flag("--version", "dyt-onnx " DYT_VERSION);
  app.require_subcommand(1);
  Arguments given;
  add_commands(app, given);
  try {
    app.parse(count, words);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kWrongUsage;
  }
  given.options.progress = progress_to_stderr();
  if (app.got_subcommand("probe")) return probe(given);
  onnx::Quality quality;
  if (app.got_subcommand("convert")) {
    const onnx::Conversion result =
        onnx::convert(given.model, given.data, given.output, given.options);
    print(result, given);
    std::cerr << "The model is " << printable(given.output) << '\n';
    quality = result.quality;
  } else {
    quality = onnx::compare(given.model, given.other, given.data, given.options.task,
                            given.options.progress);
    print(quality, given);
  }
  return quality.verdict == "poor" ? kPoor : 0;
}

}  // namespace
}  // namespace dyt::command

int main(int count, char** words) {
  std::signal(SIGXFSZ, SIG_IGN);  // so that a write past a limit fails, and its draft is removed
  try {
    return dyt::command::run(count, words);
  } catch (const std::bad_alloc&) {
    std::cerr << "dyt-onnx: there is not enough memory\n";
  } catch (const std::exception& error) {
    std::cerr << "dyt-onnx: " << dyt::command::printable(error.what()) << '\n';
  }
  return dyt::command::kFailed;
}
