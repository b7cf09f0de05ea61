// Writes a file so that it is whole or absent, and never in the place of an input.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <vector>

#include "onnx/refusal.hpp"

namespace dyt::onnx {

namespace fs = std::filesystem;

// Call before the work, so that it fails at once.
inline void check_output(const fs::path& path, bool overwrite,
                         const std::vector<fs::path>& inputs) {
  std::error_code ignored;
  for (const fs::path& input : inputs) {
    if (fs::equivalent(path, input, ignored)) {
      refuse("the output {} is an input; choose another", path.string());
    }
  }
  if (!path.has_filename() || (fs::exists(path) && !fs::is_regular_file(path))) {
    refuse("the output {} is a folder, or no plain file", path.string());
  }
  if (fs::exists(fs::symlink_status(path)) && !overwrite) {
    refuse("{} exists; pass --overwrite to replace it", path.string());
  }
  fs::path folder = fs::absolute(path).parent_path();
  while (!fs::exists(folder)) folder = folder.parent_path();
  if (!fs::is_directory(folder) || access(folder.c_str(), W_OK) != 0) {
    refuse("cannot write {}, as {} is no folder that may be written to", path.string(),
           folder.string());
  }
}

// `write` is given the stream.
template <class Write>
void write_whole(const fs::path& path, Write write) {
  const fs::path folder = fs::absolute(path).parent_path();
  fs::create_directories(folder);
  const fs::path draft = folder / fmt::format(".dyt-{}.partial", getpid());
  const int handle = open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (handle < 0) refuse("cannot write {}: {}", path.string(), std::strerror(errno));
  try {
    std::ofstream stream(draft, std::ios::binary);
    write(stream);
    stream.close();
    if (!stream || fsync(handle) != 0) {
      refuse("cannot write {}: {}", path.string(), std::strerror(errno));
    }
    fs::rename(draft, path);
  } catch (...) {
    close(handle);
    unlink(draft.c_str());
    throw;
  }
  close(handle);
}

}  // namespace dyt::onnx
