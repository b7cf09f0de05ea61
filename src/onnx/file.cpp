#include "onnx/file.hpp"

#include <onnx/inliner/inliner.h>

#include <algorithm>
#include <charconv>
#include <fstream>

#include "onnx/output_file.hpp"
#include "onnx/refusal.hpp"

namespace dyt::onnx {
namespace {

// Protobuf writes at most 2^31 bytes, and a conversion adds a few percent.
constexpr Index kMostBytes = 2'000'000'000;
constexpr int kMostNodes = 20'000;
constexpr int kOldestOpset = 11;

void for_tensors(proto::GraphProto& graph, const std::function<void(proto::TensorProto&)>& use) {
  if (graph.sparse_initializer_size() > 0) {
    refuse("its initialiser {} is sparse", graph.sparse_initializer(0).values().name());
  }
  for (proto::TensorProto& tensor : *graph.mutable_initializer()) use(tensor);
  for (Node& node : *graph.mutable_node()) {
    for (proto::AttributeProto& each : *node.mutable_attribute()) {
      if (each.has_sparse_tensor() || each.tensors_size() + each.graphs_size() > 0) {
        refuse("{} has the attribute {}, of a kind that is not read", describe(node), each.name());
      }
      if (each.has_t()) use(*each.mutable_t());
      if (each.has_g()) for_tensors(*each.mutable_g(), use);
    }
  }
}

Index byte_count(const proto::TensorProto& tensor) {
  Index bytes = size_of(tensor.data_type());
  for (const Index size : tensor.dims()) {
    if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes)) {
      refuse("the tensor {} has an impossible shape", tensor.name());
    }
  }
  return bytes;
}

struct External {
  fs::path file;
  Index offset = 0;
  Index length = 0;
};

bool is_inside(const fs::path& path, const fs::path& folder) {
  return std::ranges::mismatch(folder, path).in1 == folder.end();
}

External locate(const proto::TensorProto& tensor, const fs::path& model) {
  std::map<std::string, std::string> entries;
  for (const auto& entry : tensor.external_data()) entries[entry.key()] = entry.value();
  const auto number = [&](const std::string& key, Index otherwise) {
    if (!entries.contains(key)) return otherwise;
    const std::string& text = entries[key];
    Index value = -1;
    std::from_chars(text.data(), text.data() + text.size(), value);
    return value;
  };
  const fs::path location = fs::path(entries["location"]).lexically_normal();
  const fs::path folder = fs::canonical(fs::absolute(model).parent_path());
  const fs::path file = fs::weakly_canonical(folder / location);
  // In the Hub's cache the model and its data are both links into another folder.
  const bool is_beside =
      is_inside(file, folder) || file.parent_path() == fs::canonical(model).parent_path();
  if (location.empty() || location.is_absolute() || *location.begin() == ".." || !is_beside) {
    refuse("the tensor {} has its data in {}, which is not beside the model", tensor.name(),
           entries["location"]);
  }
  if (!fs::is_regular_file(file)) {
    refuse("the tensor {} has its data in {}, which is missing", tensor.name(), location.string());
  }
  const auto size = static_cast<Index>(fs::file_size(file));
  const Index offset = number("offset", 0);
  const Index length = number("length", byte_count(tensor));
  if (length > kMostBytes) refuse("the tensor {} is larger than the limit of 2 GB", tensor.name());
  if (offset < 0 || length < 0 || offset > size - length) {
    refuse("the data of the tensor {} lies past the end of {}", tensor.name(), location.string());
  }
  return {file, offset, length};
}

void read_external_data(proto::GraphProto& graph, const fs::path& model, File& file) {
  std::vector<std::pair<proto::TensorProto*, External>> tensors;
  for_tensors(graph, [&](proto::TensorProto& tensor) {
    if (tensor.data_location() != proto::TensorProto::EXTERNAL) return;
    file.bytes += tensors.emplace_back(&tensor, locate(tensor, model)).second.length;
    if (file.bytes > kMostBytes) refuse("with its external data it is past the limit of 2 GB");
  });
  for (const auto& [tensor, where] : tensors) {
    std::ifstream stream(where.file, std::ios::binary);
    std::string& bytes = *tensor->mutable_raw_data();
    bytes.resize(where.length);
    if (!stream.seekg(where.offset).read(bytes.data(), where.length)) {
      refuse("cannot read {}", where.file.string());
    }
    tensor->clear_external_data();
    tensor->clear_data_location();
    if (std::ranges::count(file.parts, where.file) == 0) file.parts.push_back(where.file);
  }
}

// Other types may stay in their own fields, which only the runtime reads.
void store_as_bytes(proto::TensorProto& tensor) {
  const auto take = [&](auto& field) {
    tensor.mutable_raw_data()->assign(reinterpret_cast<const char*>(field.data()),
                                      field.size() * sizeof field.Get(0));
    std::remove_reference_t<decltype(field)>().Swap(&field);
  };
  if (tensor.float_data_size() > 0) take(*tensor.mutable_float_data());
  if (tensor.int64_data_size() > 0) take(*tensor.mutable_int64_data());
  const Index wanted = byte_count(tensor);
  const bool is_checked = tensor.data_type() == kFloat || tensor.has_raw_data();
  if (is_checked && size_of(tensor.data_type()) > 0 && std::ssize(tensor.raw_data()) != wanted) {
    refuse("the tensor {} has {} bytes, and its shape needs {}", tensor.name(),
           tensor.raw_data().size(), wanted);
  }
}

Network take_apart(proto::ModelProto model) {
  Network network;
  for (const auto& each : model.opset_import()) {
    if (each.domain().empty() || each.domain() == "ai.onnx") {
      network.opset = static_cast<int>(each.version());
    }
  }
  if (network.opset < kOldestOpset) {
    refuse("its opset is {}; export it at {} or later", network.opset, kOldestOpset);
  }
  proto::GraphProto& graph = *model.mutable_graph();
  for_tensors(graph, store_as_bytes);
  for (proto::TensorProto& tensor : *graph.mutable_initializer()) {
    const std::string name = tensor.name();
    network.constants[name] = std::make_shared<proto::TensorProto>(std::move(tensor));
  }
  for (Node& node : *graph.mutable_node()) {
    if (node.output_size() == 0) refuse("{} has no output", describe(node));
    if (node.op_type() == "Constant" && node.attribute_size() == 1 && node.attribute(0).has_t()) {
      proto::TensorProto& tensor = *node.mutable_attribute(0)->mutable_t();
      tensor.set_name(node.output(0));
      network.constants[node.output(0)] = std::make_shared<proto::TensorProto>(std::move(tensor));
    } else {
      network.nodes.push_back(std::move(node));
    }
  }
  graph.clear_node();
  graph.clear_initializer();
  constexpr Index first_with_plain_initialisers = 4;  // Before it each must be an input too.
  model.set_ir_version(std::max(model.ir_version(), first_with_plain_initialisers));
  network.header = std::move(model);
  network.tidy();
  return network;
}

void require_known_inputs(const Network& network) {
  const Wiring wiring(network);
  std::set<std::string> given;
  for (const auto& input : network.header.graph().input()) given.insert(input.name());
  const auto is_known = [&](const std::string& name) {
    return given.contains(name) || network.constants.contains(name) ||
           wiring.writer(name) != nullptr;
  };
  for (const Node& node : network.nodes) {
    for (const std::string& name : inputs_of(node)) {
      if (!is_known(name)) refuse("{} reads {}, which nothing gives", describe(node), name);
    }
  }
  for (const std::string& name : network.output_names()) {
    if (!is_known(name)) refuse("nothing gives its output {}", name);
  }
}

File read(const fs::path& path) {
  if (!fs::is_regular_file(path)) refuse("there is no such file");
  File file{{}, {path}, static_cast<Index>(fs::file_size(path))};
  if (file.bytes > kMostBytes) refuse("it is past the limit of 2 GB");
  proto::ModelProto model;
  std::ifstream stream(path, std::ios::binary);
  if (!stream) refuse("{}", std::strerror(errno));
  if (!model.ParseFromIstream(&stream) || model.graph().output_size() == 0) {
    refuse("it is damaged, or no ONNX file");
  }
  if (model.functions_size() > 0) proto::inliner::InlineLocalFunctions(model, true);
  if (model.graph().node_size() > kMostNodes) {
    refuse("it has {} nodes, and the limit is {}", model.graph().node_size(), kMostNodes);
  }
  model.clear_functions();
  model.clear_training_info();
  read_external_data(*model.mutable_graph(), path, file);
  file.network = take_apart(std::move(model));
  require_known_inputs(file.network);
  return file;
}

bool is_quantised(const Node& node) {
  const std::string& op = node.op_type();
  return op.find("uantize") != std::string::npos || op.find("Integer") != std::string::npos ||
         op.starts_with("QLinear") ||
         is_one_of(node, {"MatMulNBits", "MatMulBnb4", "QAttention", "QGemm"});
}

}  // namespace

File load(const fs::path& path) {
  try {
    return read(path);
  } catch (const std::exception& error) {
    refuse("cannot read {}: {}", path.string(), error.what());
  }
}

void require_float32(const Network& network) {
  for (const Node& node : network.nodes) {
    if (is_quantised(node)) {
      refuse("the model is quantised, as at {}; pass the float32 file", describe(node));
    }
    for (const std::string& input : node.input()) {
      const auto found = network.constants.find(input);
      if (found == network.constants.end() || found->second->dims_size() < 2) continue;
      if (const Type type = found->second->data_type(); is_real(type) && type != kFloat) {
        refuse("{} has weights in {}; pass the float32 file", describe(node), name_of(type));
      }
    }
  }
}

void with_model(const Network& network, const std::function<void(proto::ModelProto&)>& use) {
  proto::ModelProto model = network.header;
  model.mutable_graph()->mutable_node()->Add(network.nodes.begin(), network.nodes.end());
  auto* lent = model.mutable_graph()->mutable_initializer();
  const auto give_back = [](auto* all) {
    all->UnsafeArenaExtractSubrange(0, all->size(), nullptr);
  };
  const std::unique_ptr<std::remove_pointer_t<decltype(lent)>, decltype(give_back)> loan(lent);
  for (const auto& [name, values] : network.constants) {
    lent->UnsafeArenaAddAllocated(const_cast<proto::TensorProto*>(values.get()));
  }
  use(model);
}

Index save(const Network& network, const fs::path& path) {
  with_model(network, [&](const proto::ModelProto& model) {
    if (model.ByteSizeLong() > std::numeric_limits<int>::max()) {
      refuse("the converted model is larger than the 2 GB that one ONNX file holds");
    }
    write_whole(path, [&](std::ostream& stream) {
      if (!model.SerializeToOstream(&stream)) stream.setstate(std::ios::badbit);
    });
  });
  return static_cast<Index>(fs::file_size(path));
}

}  // namespace dyt::onnx
