// Opens the data, and checks it against the model's inputs. batches.cpp puts it together.
#include "onnx/examples.hpp"

#include <algorithm>

#include "measures/held_out.hpp"
#include "onnx/refusal.hpp"

namespace dyt::onnx {
namespace {

namespace fs = std::filesystem;

// Of more, an evenly spaced sample is used.
constexpr Index kMostTexts = 16'384, kMostOthers = 2048;

std::string in_words(const Shape& shape) {
  Names sizes;
  for (const Index size : shape) sizes.push_back(size < 0 ? "any" : std::to_string(size));
  return fmt::format("({})", fmt::join(sizes, ", "));
}

bool is_mask(const std::string& name) { return name.ends_with("mask"); }

}  // namespace

Examples::Examples(const std::vector<const Network*>& networks, const Data& data) {
  for (const Network* network : networks) {
    for (const auto* input : network->inputs()) declare(*input);
  }
  if (inputs_.empty()) refuse("the model has no input");
  for (const auto& [name, input] : inputs_) {
    const bool may_be_ids = !is_real(input.type) && input.shape.size() == 2 && !is_mask(name) &&
                            !name.starts_with("decoder_") && name != "position_ids" &&
                            name != "token_type_ids";
    if (may_be_ids && (ids_.empty() || name == "input_ids")) ids_ = name;
    if (input.shape[0] > 0 && name != "position_ids") fixed_rows_ = input.shape[0];
  }
  open(data);
  if (!ids_.empty()) {
    length_ = inputs_.at(ids_).array.shape[0];
    has_fixed_length_ = inputs_.at(ids_).shape[1] > 0;
  }

  Index count = 0;
  for (const auto& [name, input] : inputs_) count = std::max(count, input.array.count);
  for (const auto& [name, input] : inputs_) {
    if (input.array.read && input.array.count != count) {
      refuse("the input {} has {} examples, and another has {}", name, input.array.count, count);
    }
  }
  const Index used = std::min(count, ids_.empty() ? kMostOthers : kMostTexts);
  for (Index i = 0; i < used; ++i) {
    const Index example = i * count / used;
    if (!ids_.empty() && ids_of(example).empty()) continue;
    std::size_t hash = 0;
    for (const auto& [name, input] : inputs_) {
      // Only what tells examples apart, so that files with other inputs hold out the same ones.
      const bool tells = input.array.read && (name == ids_ || !can_make_up(name));
      if (tells) hash = hash * 31 + input.array.hash(example);
    }
    by_hash_.emplace(hash, example);
  }
  if (by_hash_.empty()) refuse("the input attention_mask hides every token");
}

void Examples::declare(const proto::ValueInfoProto& value) {
  const auto& tensor = value.type().tensor_type();
  if (size_of(tensor.elem_type()) == 0 || tensor.shape().dim_size() == 0) {
    refuse("the input {} is no tensor of numbers with an axis of examples", value.name());
  }
  Shape shape;
  for (const auto& size : tensor.shape().dim())
    shape.push_back(size.has_dim_value() ? std::max<Index>(size.dim_value(), -1) : -1);
  const Type type = is_real(tensor.elem_type()) ? kFloat : tensor.elem_type();
  Shape& known = inputs_.emplace(value.name(), Input{type, shape, {}}).first->second.shape;
  const auto agree = [](Index a, Index b) { return a == b || a < 0 || b < 0; };
  if (!std::ranges::equal(known, shape, agree)) {
    refuse("the input {} is {} in one model, and {} in the other", value.name(), in_words(known),
           in_words(shape));
  }
  std::ranges::transform(known, shape, known.begin(), std::ranges::max);
}

bool Examples::can_make_up(const std::string& name) const {
  const bool is_beside_ids =
      name == "attention_mask" || name == "position_ids" || name == "token_type_ids";
  if (is_beside_ids) return !ids_.empty() && inputs_.at(name).shape.size() == 2;
  return !ids_.empty() && name.starts_with("past") && inputs_.at(name).shape.size() > 2;
}

void Examples::open(const Data& data) {
  if (!fs::is_directory(data.folder)) refuse("the data {} is no folder", data.folder.string());
  std::map<std::string, fs::path> files;
  for (const fs::directory_entry& entry : fs::directory_iterator(data.folder)) {
    const fs::path& path = entry.path();
    if (path.extension() == ".npy" && !path.filename().string().starts_with('.'))
      files[path.stem()] = path;
  }
  if (inputs_.size() == 1) {
    auto& [name, input] = *inputs_.begin();
    // Exporters name a lone input in many ways.
    if (files.size() == 1) files[name] = fs::path(files.begin()->second);
    if (files.empty() && input.shape.size() == 4 && is_real(input.type)) {
      input.array = open_pictures(data, {input.shape.begin() + 1, input.shape.end()});
      if (input.array.read) return;
    }
  }
  if (!files.empty() && !(data.mean.empty() && data.std.empty() && data.size == 0)) {
    refuse("--mean, --std and --size are for pictures, and {} has .npy files",
           data.folder.string());
  }
  for (auto& [name, input] : inputs_) {
    if (files.contains(name)) {
      input.array = open_npy(files[name]);
    } else if (!can_make_up(name)) {
      refuse("{} has no {}.npy for the input {}, of {} and the shape {}", data.folder.string(),
             name, name, name_of(input.type), in_words(input.shape));
    }
  }
  if (!ids_.empty()) check(ids_, inputs_.at(ids_));  // The others are checked against it.
  for (const auto& [name, input] : inputs_) {
    if (input.array.read) check(name, input);
  }
}

void Examples::check(const std::string& name, const Input& input) const {
  const Array& array = input.array;
  Shape given = array.shape;
  const auto fits = [](Index size, Index wanted) { return wanted < 0 || size == wanted; };
  if (!std::ranges::equal(given, std::span(input.shape).subspan(1), fits)) {
    given.insert(given.begin(), array.count);
    refuse(
        "the input {} takes the shape {}, with any number of examples first, and its file has {}",
        name, in_words(input.shape), in_words(given));
  }
  if (is_real(array.type) != is_real(input.type) && !is_mask(name)) {
    refuse("the input {} takes {}, and its file has {}", name, name_of(input.type),
           name_of(array.type));
  }
  if (!can_make_up(name) || given.size() != 1) return;
  const Index tokens = inputs_.at(ids_).array.shape[0];
  const bool covers_cache = is_mask(name) && std::ranges::any_of(inputs_, [](const auto& each) {
                              return each.first.starts_with("past") && each.second.array.read;
                            });
  if (given[0] < tokens || (given[0] > tokens && !covers_cache)) {
    refuse("the input {} has {} tokens an example, and {} has {}", name, given[0], ids_, tokens);
  }
}

std::vector<Index> Examples::all() const {
  std::vector<Index> examples;
  for (const auto& [hash, example] : by_hash_) examples.push_back(example);
  return examples;
}

Split Examples::split() const {
  using namespace measures;
  const Index count = std::ssize(by_hash_);
  if (count < 3)
    refuse("the data has {} different examples, too few to hold any out; pass more", count);
  const Index held =
      std::min(count / kHeldOutOneIn, ids_.empty() ? kMostHeldOutPictures : kMostHeldOut);
  const Index checked = std::clamp((count - held) / kValidationOneIn, Index{1}, kMostValidated);
  Split parts;
  Index place = 0;
  for (const auto& [hash, example] : by_hash_) {
    (place < held             ? parts.held_out
     : place < held + checked ? parts.validation
                              : parts.fitted)
        .push_back(example);
    ++place;
  }
  return parts;
}

// Of so few bits that it tells nothing of any one example.
std::string Examples::fingerprint() const {
  std::uint32_t sum = 0;
  for (const auto& [hash, example] : by_hash_) sum = sum * 31 + static_cast<std::uint32_t>(hash);
  return fmt::format("{:08x}", sum);
}

std::vector<fs::path> Examples::files() const {
  std::vector<fs::path> all;
  for (const auto& [name, input] : inputs_)
    all.insert(all.end(), input.array.files.begin(), input.array.files.end());
  return all;
}

bool Examples::are_plain_texts() const {
  const auto is_text = [&](const auto& each) {
    const auto& [name, input] = each;
    return name == ids_ || (can_make_up(name) && !(name.starts_with("past") && input.array.read));
  };
  return !ids_.empty() && std::ranges::all_of(inputs_, is_text);
}

}  // namespace dyt::onnx
