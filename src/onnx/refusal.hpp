#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <stdexcept>
#include <utility>

namespace dyt::onnx {

// For a fault in what the user gave.
template <class... Arguments>
[[noreturn]] void refuse(fmt::format_string<Arguments...> message, Arguments&&... arguments) {
  throw std::invalid_argument(fmt::format(message, std::forward<Arguments>(arguments)...));
}

}  // namespace dyt::onnx
