// The results of dyt-onnx as text, as JSON and as a page.
#pragma once

#include <string>
#include <vector>

#include "dyt/onnx.hpp"

namespace dyt::command {

// Its first row is the header.
struct Table {
  std::vector<std::vector<std::string>> rows;
  std::vector<std::string> notes;
};

Table table_of(const onnx::Probe& probe);

// With control characters spelt out, since a terminal would obey them.
std::string printable(const std::string& text);

std::string as_text(const onnx::Probe& probe);
std::string as_text(const onnx::Quality& quality);
std::string as_text(const onnx::Conversion& conversion);

std::string as_json(const onnx::Probe& probe);
std::string as_json(const onnx::Quality& quality);
std::string as_json(const onnx::Conversion& conversion);

// It needs no other file, and runs no script.
std::string as_page(const onnx::Probe& probe, const std::string& title);

}  // namespace dyt::command
