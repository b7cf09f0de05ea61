#include "onnx/runtime.hpp"

#include <onnxruntime_cxx_api.h>

#include <algorithm>

#include "onnx/algebra.hpp"
#include "onnx/file.hpp"
#include "onnx/refusal.hpp"

namespace dyt::onnx {
namespace {

// A constant of this size is given as an input, so the runtime reads it where it lies.
constexpr std::size_t kLargeConstant = 32 << 10;
// The newest that the runtime is sure to know. Later ones add types, and operators that it refuses.
constexpr Index kNewestOpset = 24, kNewestFormat = 11;

Ort::Env& environment() {
  // Never destroyed, since its threads must not be joined while the process exits.
  static Ort::Env* const shared = [] {
    Ort::ThreadingOptions threads;
    threads.SetGlobalIntraOpNumThreads(thread_count()).SetGlobalInterOpNumThreads(1);
    threads.SetGlobalSpinControl(0);  // The BLAS needs the same cores between runs.
    auto* made = new Ort::Env(threads, ORT_LOGGING_LEVEL_FATAL, "dyt");
    made->DisableTelemetryEvents();
    return made;
  }();
  return *shared;
}

void declare(proto::ValueInfoProto& value, const std::string& name, const Tensor& like,
             bool with_sizes) {
  value.set_name(name);
  auto& type = *value.mutable_type()->mutable_tensor_type();
  type.set_elem_type(like.type);
  for (const Index size : with_sizes ? like.shape : Shape()) {
    type.mutable_shape()->add_dim()->set_dim_value(size);
  }
}

Tensor owning(Ort::Value value) {
  const auto held = std::make_shared<Ort::Value>(std::move(value));
  const auto about = held->GetTensorTypeAndShapeInfo();
  return {about.GetElementType(), about.GetShape(), {held, held->GetTensorMutableRawData()}};
}

}  // namespace

Program::Program(const Network& network, std::vector<const Node*> nodes, Names outputs)
    : network_(&network), nodes_(std::move(nodes)), outputs_(std::move(outputs)) {}

Program Program::whole(const Network& network, Names outputs) {
  Program program(network, Wiring(network).needed_for(network.output_names(), {}),
                  std::move(outputs));
  program.is_whole_ = true;
  program.start_part({});
  return program;
}

Program Program::as_deployed(const Network& network, Names outputs) {
  Program program(network, {}, std::move(outputs));
  for (const auto* input : network.inputs()) {
    program.inputs_[input->name()] = input->type().tensor_type().elem_type();
  }
  with_model(network, [&](proto::ModelProto& model) { program.start(model, true); });
  return program;
}

void Program::start(proto::ModelProto& model, bool is_default) {
  model.set_ir_version(std::min(model.ir_version(), kNewestFormat));
  for (auto& each : *model.mutable_opset_import()) {
    each.set_version(std::min(each.version(), kNewestOpset));
  }
  Ort::Env& shared = environment();
  Ort::SessionOptions options;
  options.DisablePerSessionThreads();
  // An arena for each of many parts would hold on to the memory of them all.
  if (!is_default) options.DisableCpuMemArena().DisableMemPattern();
  // It removes a Range that is also an output.
  if (!is_whole_ && !is_default) {
    options.AddConfigEntry("optimization.disable_specified_optimizers", "GatherToSliceFusion");
  }
  const std::string bytes = model.SerializeAsString();
  try {
    session_ = std::make_shared<Ort::Session>(shared, bytes.data(), bytes.size(), options);
  } catch (const Ort::Exception& error) {
    refuse("ONNX Runtime does not take the model: {}", error.what());
  }
}

void Program::start_part(const Values& values) {
  proto::ModelProto model = is_whole_ ? network_->header : proto::ModelProto();
  model.set_ir_version(network_->header.ir_version());
  *model.mutable_opset_import() = network_->header.opset_import();
  proto::GraphProto& graph = *model.mutable_graph();
  graph.set_name("part");
  graph.clear_input();
  std::set<std::string> seen;
  for (const auto* input : is_whole_ ? network_->inputs() : decltype(network_->inputs())()) {
    seen.insert((*graph.add_input() = *input).name());
    inputs_[input->name()] = input->type().tensor_type().elem_type();
  }
  for (const Node* node : nodes_) {
    *graph.add_node() = *node;
    for (const std::string& name : inputs_of(*node)) {
      if (!seen.insert(name).second) continue;
      const std::optional<Tensor> weight = network_->constant(name);
      if (weight && weight->bytes().size() >= kLargeConstant && is_real(weight->type)) {
        declare(*graph.add_input(), name, weights_[name] = *weight, true);
      } else if (network_->constants.contains(name)) {
        *graph.add_initializer() = *network_->constants.at(name);
      } else {
        declare(*graph.add_input(), name, values.at(name), false);
        inputs_[name] = values.at(name).type;
      }
    }
    seen.insert(node->output().begin(), node->output().end());
  }
  for (const std::string& name : is_whole_ ? Names() : outputs_) graph.add_output()->set_name(name);
  start(model, false);
}

Values Program::run(const Values& values) {
  if (outputs_.empty()) return {};
  if (!session_) start_part(values);
  Values given = weights_;
  for (const auto& [name, type] : inputs_) given[name] = values.at(name).to(type);

  const auto memory = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
  std::vector<const char*> input_names, output_names;
  std::vector<Ort::Value> inputs;
  for (const auto& [name, x] : given) {
    input_names.push_back(name.c_str());
    inputs.push_back(Ort::Value::CreateTensor(memory, x.memory.get(), x.bytes().size(),
                                              x.shape.data(), x.shape.size(),
                                              static_cast<ONNXTensorElementDataType>(x.type)));
  }
  for (const std::string& name : outputs_) output_names.push_back(name.c_str());
  try {
    std::vector<Ort::Value> outputs =
        session_->Run(Ort::RunOptions(), input_names.data(), inputs.data(), inputs.size(),
                      output_names.data(), output_names.size());
    Values results;
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (!outputs[i].IsTensor()) refuse("the value {} is no tensor", outputs_[i]);
      results[outputs_[i]] = owning(std::move(outputs[i]));
    }
    return results;
  } catch (const Ort::Exception& error) {
    refuse("the model does not run on this data: {}", error.what());
  }
}

}  // namespace dyt::onnx
