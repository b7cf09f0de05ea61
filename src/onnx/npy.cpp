#include <algorithm>
#include <fstream>
#include <xtensor/xnpy.hpp>

#include "onnx/arrays.hpp"
#include "onnx/refusal.hpp"

namespace dyt::onnx {
namespace {

constexpr Index kLargestExample = Index{1} << 30;  // bytes
constexpr std::size_t kLongestHeader = 10'000;     // as in NumPy

struct Header {
  std::string type;
  bool is_column_major = false;
  std::vector<std::size_t> shape;
};

Header read_header(std::istream& stream) {
  unsigned char major = 0, minor = 0;
  xt::detail::read_magic(stream, &major, &minor);
  std::size_t length = 0;
  for (int i = 0; i < (major == 1 ? 2 : 4); ++i)
    length |= std::size_t(stream.get() & 0xff) << 8 * i;
  std::string text(std::min(length, kLongestHeader), 0);
  if (text.empty() || !stream.read(text.data(), std::ssize(text)))
    refuse("its header is cut short");
  Header header;
  xt::detail::parse_header(text, header.type, &header.is_column_major, header.shape);
  return header;
}

Type type_named(const std::string& name) {
  using Types = proto::TensorProto;
  static const std::map<std::string, Type> types{
      {"f2", Types::FLOAT16}, {"f4", kFloat},        {"f8", Types::DOUBLE}, {"i1", Types::INT8},
      {"i2", Types::INT16},   {"i4", Types::INT32},  {"i8", kInt64},        {"u1", Types::UINT8},
      {"u2", Types::UINT16},  {"u4", Types::UINT32}, {"u8", Types::UINT64}, {"b1", Types::BOOL}};
  const auto found = types.find(name.substr(1));
  if (found == types.end()) refuse("it holds the type {}, and no plain numbers", name);
  return found->second;
}

// In a column-major file the examples' values alternate, and their axes are reversed.
void gather_columns(const std::string& all, Index example, Index count, const Tensor& result) {
  const Index size = size_of(result.type);
  for (Index place = 0; place < result.size(); ++place) {
    Index reversed = 0;
    for (Index axis = std::ssize(result.shape) - 1, rest = place; axis >= 0; --axis) {
      reversed = reversed * result.shape[axis] + rest % result.shape[axis];
      rest /= result.shape[axis];
    }
    std::memcpy(&result.bytes()[place * size], &all[(reversed * count + example) * size], size);
  }
}

Array open_array(const std::filesystem::path& file) {
  const auto stream = std::make_shared<std::ifstream>(file, std::ios::binary);
  if (!*stream) refuse("{}", std::strerror(errno));
  const Header header = read_header(*stream);
  const Index start = stream->tellg();
  const Type type = type_named(header.type);
  if (header.shape.empty() || std::ranges::count(header.shape, 0) > 0) refuse("it has no example");
  const Index present = static_cast<Index>(std::filesystem::file_size(file)) - start;
  Index total = size_of(type);
  for (const std::size_t size : header.shape) {
    if (__builtin_mul_overflow(total, size, &total) || total > present) refuse("it is cut short");
  }
  const auto count = static_cast<Index>(header.shape[0]);
  if (total / (header.is_column_major ? 1 : count) > kLargestExample) {
    refuse("one example, or a whole array in Fortran's order, is past the limit of 1 GB");
  }
  const auto all = std::make_shared<std::string>(header.is_column_major ? total : 0, 0);
  stream->read(all->data(), std::ssize(*all));

  Array array{{file}, type, count, {header.shape.begin() + 1, header.shape.end()}, {}, {}};
  array.read = [=, shape = array.shape](Index example) {
    Tensor result = Tensor::zeros(type, shape);
    const std::span<std::byte> bytes = result.bytes();
    if (header.is_column_major) {
      gather_columns(*all, example, count, result);
    } else if (!stream->seekg(start + example * std::ssize(bytes))
                    .read(static_cast<char*>(result.memory.get()), std::ssize(bytes))) {
      refuse("cannot read {}", file.string());
    }
    for (Index i = 0; header.type[0] == '>' && i < result.size(); ++i) {
      std::ranges::reverse(bytes.subspan(i * size_of(type), size_of(type)));
    }
    return result;
  };
  array.hash = [read = array.read](Index example) {
    const Tensor given = read(example);
    const Tensor values = given.to(is_real(given.type) ? kFloat : kInt64);
    return std::hash<std::string_view>()(
        {static_cast<const char*>(values.memory.get()), values.bytes().size()});
  };
  return array;
}

}  // namespace

Array open_npy(const std::filesystem::path& file) {
  try {
    return open_array(file);
  } catch (const std::exception& error) {
    refuse("cannot read {} as an array of NumPy: {}", file.string(), error.what());
  }
}

}  // namespace dyt::onnx
