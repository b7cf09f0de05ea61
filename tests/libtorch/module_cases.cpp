// usage: module_cases [FILE]   FILE is what save_layers.py wrote.
// Runs every case on the CPU, and on a GPU if torch sees one.
#include <torch/cuda.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/serialize.h>

#include <fstream>
#include <iostream>
#include <iterator>
#include <sstream>

#include "numeric_cases.hpp"

namespace cases {
namespace {

std::vector<char> saved_by_python;

void a_new_layer_has_its_starting_values(at::Device) {
  dyt::DyT layer(DyTOptions({2, 3}).init_alpha(0.25).init_weight(4).squash(dyt::Squash::erf));
  for (int round = 0; round < 2; ++round) {
    EXPECT(layer->alpha.equal(torch::full({1}, 0.25F)) && layer->shift.equal(torch::zeros({1})));
    EXPECT(layer->weight.equal(torch::full({2, 3}, 4.0F)));
    EXPECT(layer->bias.equal(torch::zeros({2, 3})) && layer->buffers().empty());
    for (const Tensor& parameter : layer->parameters()) parameter.detach().fill_(7);
    layer->reset_parameters();
  }
  EXPECT(dyt::DyT(DyTOptions(8).init_shift(2))->shift.equal(torch::full({1}, 2.0F)));
  EXPECT(dyt::DyT(8)->alpha.item<float>() == 0.5F && dyt::DyT(8)->weight.eq(1).all().item<bool>());
}

void it_prints_its_unusual_options(at::Device) {
  EXPECT(c10::str(dyt::DyT(8)) == "dyt::DyT([8], init_alpha=0.5)");
  const auto options = DyTOptions({2, 3}).bias(false).channels_first(true).squash(dyt::Squash::erf);
  EXPECT(c10::str(dyt::DyT(options)) ==
         "dyt::DyT([2, 3], init_alpha=0.5, bias=false, channels_first=true, squash=erf)");
  EXPECT(c10::str(dyt::DyT(DyTOptions({8}).elementwise_affine(false).init_weight(2))) ==
         "dyt::DyT([8], init_alpha=0.5, init_weight=2, elementwise_affine=false)");
}

torch::nn::Sequential random_stack() {
  const auto kind = floats(at::kCPU).dtype(at::kDouble);
  return torch::nn::Sequential(
      random_layer(DyTOptions(6).squash(dyt::Squash::erf), kind),
      random_layer(DyTOptions(6).elementwise_affine(false).init_weight(3), kind));
}

void a_clone_is_equal_and_apart(at::Device device) {
  torch::nn::Sequential model = random_stack();
  const auto copy = std::dynamic_pointer_cast<torch::nn::SequentialImpl>(model->clone(device));
  const Tensor x = torch::randn({4, 6}, at::kDouble);
  const Tensor y = model->forward(x);
  expect_near("the clone's y", copy->forward(x.to(device)), y, 16);
  for (const Tensor& parameter : copy->parameters()) parameter.detach().zero_();
  EXPECT(model->forward(x).equal(y) && !copy->forward(x.to(device)).any().item<bool>());
}

void an_archive_restores_it(at::Device) {
  torch::nn::Sequential model = random_stack(), other = random_stack();
  const Tensor x = torch::randn({4, 6}, at::kDouble);
  std::stringstream archive;
  torch::save(model, archive);
  EXPECT(!other->forward(x).equal(model->forward(x)));
  torch::load(other, archive);
  EXPECT(other->forward(x).equal(model->forward(x)));
}

void load_by_name(const torch::nn::Module& model, const c10::IValue& saved) {
  const auto state = saved.toGenericDict();
  auto own = model.named_parameters();
  own.update(model.named_buffers());
  TORCH_CHECK(own.size() == state.size(), "the model has other tensors than the file");
  for (const auto& item : own) {
    const torch::Tensor values = state.at(item.key()).toTensor();
    TORCH_CHECK(values.sizes() == item->sizes(), item.key(), " has another shape");
    item->detach().copy_(values);
  }
}

void parameters_from_python_load_by_name(at::Device device) {
  const std::pair<const char*, DyTOptions> layers[] = {
      {"plain", 5},
      {"no_bias", DyTOptions({3, 5}).bias(false).squash(dyt::Squash::isru)},
      {"image", DyTOptions(3).channels_first(true).squash(dyt::Squash::erf)},
      {"shifted", DyTOptions(5).init_shift(0)},
      {"gain", DyTOptions(5).elementwise_affine(false).init_weight(2)}};
  const auto file = torch::pickle_load(saved_by_python).toGenericDict();
  EXPECT(file.size() == std::size(layers));
  for (const auto& [name, options] : layers) {
    dyt::DyT layer(options);
    layer->to(device);
    const auto saved = file.at(name).toGenericDict();
    load_by_name(*layer, saved.at("state"));
    expect_near(name, layer(saved.at("x").toTensor().to(device)), saved.at("y").toTensor(), 4);
  }
}

void meta_tensors_take_the_formula(at::Device) {
  dyt::DyT layer(8);
  for (Tensor* parameter : {&layer->alpha, &layer->weight, &layer->bias}) {
    *parameter = parameter->to(at::kMeta);
  }
  const Tensor y = layer(torch::empty({3, 8}, at::kMeta));
  EXPECT(y.is_meta() && y.sizes() == at::IntArrayRef({3, 8}));
}

void bad_arguments_are_named(at::Device device) {
  const auto refuses = [](const char* words, const DyTOptions& options) {
    expect_error(words, [&] { return dyt::DyT(options); });
  };
  refuses("no negative size, but is [-1]", -1);
  refuses("needs an axis", std::vector<std::int64_t>());
  refuses("init_alpha must be finite", DyTOptions(4).init_alpha(NAN));
  refuses("init_weight must be finite", DyTOptions(4).init_weight(INFINITY));
  refuses("init_shift must be finite", DyTOptions(4).init_shift(NAN));
  refuses("squash has the unknown value 99", DyTOptions(4).squash(dyt::Squash{99}));

  dyt::DyT layer = random_layer(4, floats(device));
  const auto rejects = [&](const char* words, const Tensor& x) {
    expect_error(words, [&] { return layer(x); });
  };
  const Tensor x = torch::ones({2, 4}, device);
  rejects("x is an undefined tensor", {});
  rejects("the axes [4] at its end, but has the shape [4, 2]", x.t());
  rejects("has the shape []", x.sum());
  rejects("float64, but is Long", x.to(at::kLong));
  rejects("x has the dtype Double, but alpha has Float", x.to(at::kDouble));
  rejects("x is on the device meta, but alpha", x.to(at::kMeta));
  rejects("x must be dense", x.to_sparse());
  layer->weight.set_data(torch::ones({3}, device));
  rejects("weight must have the shape [4] or such values for each example, but has [3]", x);
  layer = random_layer(DyTOptions(4).channels_first(true), floats(device).dtype(at::kHalf));
  rejects("the axes [4] after its first", x[0]);
  rejects("x has the dtype BFloat16, but alpha has Half", x.to(at::kBFloat16));

  const Tensor y = layer(x);
  x.add_(1);
  expect_error("modified by an inplace operation", [&] { y.sum().backward(); });
}

void released_storage_is_an_error(at::Device device) {
  for (int which = 0; which < 6; ++which) {
    dyt::DyT layer = random_layer(DyTOptions(4).init_shift(0), floats(device));
    const Tensor x = torch::ones({3, 4}, device).slice(0, 1);
    const Tensor dy = torch::ones({2, 4}, device);
    const Tensor y = layer(x);
    const Tensor all[] = {dy, x, layer->alpha, layer->weight, layer->bias, layer->shift};
    all[which].storage().unsafeGetStorageImpl()->reset();
    if (which > 0) expect_error("its storage was released", [&] { return layer(x); });
    expect_error("its storage was released", [&] { y.backward(dy); });
  }
}

void an_image_of_no_pixels_passes(at::Device device) {
  dyt::DyT layer = random_layer(DyTOptions(4).channels_first(true), floats(device));
  layer(torch::ones({2, 4, 0}, device)).sum().backward();
  EXPECT(!layer->weight.grad().any().item<bool>());
}

bool passes(const char* name, void (*run)(at::Device), at::Device device) try {
  torch::manual_seed(0);
  run(device);
  std::cout << "ok      " << device << ' ' << name << std::endl;
  return true;
} catch (const std::exception& error) {
  std::cout << "FAILED  " << device << ' ' << name << ": " << error.what() << std::endl;
  return false;
}

int failures_on(at::Device device) {
  int failures = 0;
#define RUN(name) failures += passes(#name, name, device) ? 0 : 1
  RUN(every_squash_and_dtype_is_right_on_the_kernels);
  RUN(random_shapes_and_views_are_right);
  RUN(each_example_may_have_its_own_weight_and_bias);
  RUN(an_image_keeps_its_memory_format);
  RUN(second_derivatives_are_right);
  RUN(forward_mode_gradients_are_right);
  RUN(inference_gives_the_same_bits_and_no_graph);
  RUN(the_thread_count_changes_no_bit);
  RUN(threads_may_share_a_layer);
  RUN(a_trace_records_the_formula);
  RUN(work_goes_on_the_current_stream);
  RUN(a_new_layer_has_its_starting_values);
  RUN(it_prints_its_unusual_options);
  RUN(a_clone_is_equal_and_apart);
  RUN(an_archive_restores_it);
  RUN(meta_tensors_take_the_formula);
  RUN(bad_arguments_are_named);
  RUN(released_storage_is_an_error);
  RUN(an_image_of_no_pixels_passes);
  if (!saved_by_python.empty()) RUN(parameters_from_python_load_by_name);
  return failures;
}

}  // namespace
}  // namespace cases

int main(int argc, char** argv) try {
  if (argc > 1) {
    std::ifstream file(argv[1], std::ios::binary);
    cases::saved_by_python.assign(std::istreambuf_iterator<char>(file), {});
    TORCH_CHECK(!cases::saved_by_python.empty(), "cannot read ", argv[1]);
  } else {
    std::cout << "skipped Python's parameters: no file was given\n";
  }
  int failures = cases::failures_on(at::kCPU);
  if (torch::cuda::is_available()) {
    const bool ours = cases::kernels_serve(torch::empty({1}, at::kCUDA));
    std::cout << "The GPU takes " << (ours ? "the kernels" : "the formula") << ".\n";
    failures += cases::failures_on({at::kCUDA, 0});
  } else {
    std::cout << "skipped CUDA: torch sees no GPU\n";
  }
  return failures == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << "module_cases: " << error.what() << '\n';
  return 2;
}
