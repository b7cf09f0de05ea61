// Continues a prompt with a GPT-2 or SmolLM2 folder, converted or not, always by the likeliest
// token.
#include <algorithm>
#include <chrono>
#include <fstream>
#include <iostream>
#include <string>
#include <thread>
#include <vector>

#include "model.hpp"

namespace {

constexpr const char* kUsage =
    "usage: generate FOLDER TOKEN_ID... [--count 32] [--threads N] [--logits FILE]\n"
    "FILE gets the logits of each step, as float32";

int number(const std::string& text) {
  if (text.empty() || text.size() > 9 || text.find_first_not_of("0123456789") != text.npos) {
    throw std::invalid_argument("'" + text + "' is not a whole number\n" + kUsage);
  }
  return std::stoi(text);
}

void generate(const std::vector<std::string>& words) {
  std::vector<std::int32_t> tokens;
  int count = 32;
  auto threads = static_cast<int>(std::thread::hardware_concurrency());
  std::ofstream file;
  file.exceptions(std::ios::failbit | std::ios::badbit);
  for (std::size_t i = 1; i < words.size(); ++i) {
    const std::string option = i + 1 < words.size() ? words[i] : "";
    if (option == "--count") {
      count = number(words[++i]);
    } else if (option == "--threads") {
      threads = number(words[++i]);
    } else if (option == "--logits") {
      file.open(words[++i], std::ios::binary);
    } else {
      tokens.push_back(number(words[i]));
    }
  }
  if (tokens.empty()) throw std::invalid_argument(kUsage);

  Checkpoint checkpoint(words[0]);
  Model model(checkpoint, std::ssize(tokens) + count, std::max(threads, 1));
  for (const std::int32_t token : tokens) std::cout << checkpoint.text_of(token);
  const auto start = std::chrono::steady_clock::now();
  for (int step = 0; step < count; ++step) {
    const std::span<const float> logits = model.read(tokens);
    if (file.is_open()) {
      file.write(reinterpret_cast<const char*>(logits.data()), std::ssize(std::as_bytes(logits)));
    }
    tokens = {static_cast<std::int32_t>(std::ranges::max_element(logits) - logits.begin())};
    std::cout << checkpoint.text_of(tokens[0]) << std::flush;
  }
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  std::cout << std::endl;
  std::cerr << count / time.count() << " tokens a second, with " << checkpoint.dyts.size()
            << " DyT layers on " << dyt::backend() << '\n';
}

}  // namespace

int main(int count, char** words) {
  try {
    generate({words + 1, words + count});
  } catch (const std::exception& error) {
    std::cerr << "generate: " << error.what() << '\n';
    return 1;
  }
}
