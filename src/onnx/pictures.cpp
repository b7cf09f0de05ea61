#include <gd.h>
#include <libexif/exif-data.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <set>
#include <sstream>

#include "onnx/arrays.hpp"
#include "onnx/refusal.hpp"

namespace dyt::onnx {
namespace {

namespace fs = std::filesystem;
using Picture = std::unique_ptr<gdImage, decltype(&gdImageDestroy)>;

constexpr std::uintmax_t kLargestFile = 100 << 20;
constexpr Index kLargestSide = 4096;

std::string lower_case(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::tolower(c); });
  return text;
}

std::vector<fs::path> pictures_under(const fs::path& folder) {
  const std::set<std::string> endings{".jpg", ".jpeg", ".png", ".webp",
                                      ".bmp", ".gif",  ".tif", ".tiff"};
  std::vector<fs::path> files;
  for (fs::recursive_directory_iterator entry(folder), end; entry != end; ++entry) {
    const std::string name = entry->path().filename().string();
    if (name.starts_with('.') || name == "__MACOSX") {
      entry.disable_recursion_pending();
    } else if (entry->is_regular_file() &&
               endings.contains(lower_case(entry->path().extension()))) {
      files.push_back(entry->path());
    }
  }
  std::ranges::sort(files);
  return files;
}

std::string contents(const fs::path& file) {
  if (fs::file_size(file) > kLargestFile) refuse("{} is past the limit of 100 MB", file.string());
  return (std::ostringstream() << std::ifstream(file, std::ios::binary).rdbuf()).str();
}

// By its first bytes, since a picture's name often has another format's ending.
Picture decode(std::string& bytes) {
  using Reader = gdImagePtr (*)(int, void*);
  const std::initializer_list<std::pair<std::string_view, Reader>> readers{
      {"\xff\xd8", [](int size, void* data) { return gdImageCreateFromJpegPtrEx(size, data, 0); }},
      {"\x89PNG", gdImageCreateFromPngPtr},
      {"RIFF", gdImageCreateFromWebpPtr},
      {"BM", gdImageCreateFromBmpPtr},
      {"GIF", gdImageCreateFromGifPtr},
      {"II", gdImageCreateFromTiffPtr},
      {"MM", gdImageCreateFromTiffPtr}};
  gdSetErrorMethod([](int, const char*, va_list) {});
  for (const auto& [start, read] : readers) {
    if (bytes.starts_with(start))
      return {read(static_cast<int>(bytes.size()), bytes.data()), gdImageDestroy};
  }
  return {nullptr, gdImageDestroy};
}

// A camera stores the picture as its sensor lay, and notes how to turn it: 1 to 8.
int orientation_of(const std::string& bytes) {
  const std::unique_ptr<ExifData, decltype(&exif_data_unref)> exif(
      exif_data_new_from_data(reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size()),
      exif_data_unref);
  const ExifEntry* entry =
      exif ? exif_content_get_entry(exif->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION) : nullptr;
  if (entry == nullptr || entry->size < 2) return 1;
  return exif_get_short(entry->data, exif_data_get_byte_order(exif.get()));
}

// The middle of the picture, scaled to the size by averaging: height x width x 3.
std::vector<std::uint8_t> pixels_of(const fs::path& file, int height, int width) {
  std::string bytes = contents(file);
  const Picture whole = decode(bytes);
  if (!whole || gdImagePaletteToTrueColor(whole.get()) == 0) {
    refuse("cannot read the picture {}", file.string());
  }
  const int turn = orientation_of(bytes);
  const bool is_transposed = turn >= 5 && turn <= 8;
  const bool flips_x = turn == 2 || turn == 3 || turn == 7 || turn == 8;
  const bool flips_y = turn == 3 || turn == 4 || turn == 6 || turn == 7;
  const int across = is_transposed ? height : width, down = is_transposed ? width : height;

  const double scale = std::min(1.0 * whole->sx / across, 1.0 * whole->sy / down);
  const int kept_x = std::clamp(static_cast<int>(std::lround(across * scale)), 1, whole->sx);
  const int kept_y = std::clamp(static_cast<int>(std::lround(down * scale)), 1, whole->sy);
  const Picture scaled(gdImageCreateTrueColor(across, down), gdImageDestroy);
  if (!scaled) throw std::bad_alloc();
  gdImageAlphaBlending(scaled.get(), 0);
  gdImageCopyResampled(scaled.get(), whole.get(), 0, 0, (whole->sx - kept_x) / 2,
                       (whole->sy - kept_y) / 2, across, down, kept_x, kept_y);

  std::vector<std::uint8_t> pixels;
  for (int row = 0; row < height; ++row) {
    for (int column = 0; column < width; ++column) {
      const int x = is_transposed ? row : column, y = is_transposed ? column : row;
      const int pixel = scaled->tpixels[flips_y ? down - 1 - y : y][flips_x ? across - 1 - x : x];
      for (const int bits : {16, 8, 0}) pixels.push_back(static_cast<std::uint8_t>(pixel >> bits));
    }
  }
  return pixels;
}

Vector for_each_colour(Vector values, const char* option) {
  if (values.size() == 1) values.resize(3, Vector(values)[0]);
  if (values.size() != 3 || !converter::is_finite(Matrix::of_row(values))) {
    refuse("pictures need {}, with one value or three, as in the model's preprocessor_config.json",
           option);
  }
  return values;
}

}  // namespace

Array open_pictures(const Data& data, Shape shape) {
  const std::vector<fs::path> files = pictures_under(data.folder);
  if (files.empty()) return {};
  const bool colours_last = shape[2] == 3 && shape[0] != 3;
  Index& colours = shape[colours_last ? 2 : 0];
  if (colours != 3 && colours >= 0)
    refuse("the model's input has no axis of 3 colours; pass a .npy file");
  colours = 3;
  for (Index& size : shape) {
    if (size < 0) size = data.size;
    if (size <= 0) refuse("the model takes pictures of any size; choose one with --size");
    if (size > kLargestSide) refuse("a side of {} is past the limit of {}", size, kLargestSide);
  }
  const Vector mean = for_each_colour(data.mean, "--mean"),
               deviation = for_each_colour(data.std, "--std");
  if (std::ranges::min(deviation) <= 0) refuse("--std must be positive");

  const auto height = static_cast<int>(shape[colours_last ? 0 : 1]);
  const auto width = static_cast<int>(shape[colours_last ? 1 : 2]);
  const auto decoded = std::make_shared<std::map<Index, std::vector<std::uint8_t>>>();
  Array array{files, kFloat, std::ssize(files), shape, {}, {}};
  array.read = [=](Index example) {
    std::vector<std::uint8_t>& pixels = (*decoded)[example];
    if (pixels.empty()) pixels = pixels_of(files[example], height, width);
    Tensor result = Tensor::zeros(kFloat, shape);
    const std::span<float> values = result.as<float>();
    for (std::size_t i = 0; i < pixels.size(); ++i) {
      const std::size_t colour = i % 3;
      values[colours_last ? i : colour * (pixels.size() / 3) + i / 3] =
          (static_cast<float>(pixels[i]) / 255 - mean[colour]) / deviation[colour];
    }
    return result;
  };
  array.hash = [=](Index example) { return std::hash<std::string>()(contents(files[example])); };
  return array;
}

}  // namespace dyt::onnx
