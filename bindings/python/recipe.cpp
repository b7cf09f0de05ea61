#include "dyt/recipe.hpp"

#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include <string>
#include <utility>

#include "areas.hpp"

namespace dyt::python {
namespace {

namespace nb = nanobind;
using NameOf = const char* (*)(std::int32_t);

nb::tuple all_names(NameOf name_of) {
  nb::list names;
  for (std::int32_t value = 0; name_of(value) != nullptr; ++value) names.append(name_of(value));
  return nb::tuple(names);
}

template <class Enum>
Enum named(const char* argument, NameOf name_of, const std::string& name) {
  std::string known;
  for (std::int32_t value = 0; name_of(value) != nullptr; ++value) {
    if (name == name_of(value)) return static_cast<Enum>(value);
    known += (value == 0 ? "'" : ", '") + std::string(name_of(value)) + "'";
  }
  throw std::invalid_argument(std::string(argument) + " must be one of " + known + ", got '" +
                              name + "'");
}

Recipe recipe_named(const std::string& name) {
  return named<Recipe>("recipe", dyt_recipe_name, name);
}

}  // namespace

void bind_recipe(nb::module_ module) {
  using namespace nb::literals;
  module.attr("recipes") = all_names(dyt_recipe_name);
  module.attr("roles") = all_names(dyt_role_name);
  nb::class_<Stream>(module, "Stream")
      .def(nb::init<std::int64_t, std::int64_t, bool, double, bool, bool>(), "width"_a,
           "depth"_a = 0, "reads_tokens"_a = false, "embedding_rms"_a = 0.0,
           "follows_norms"_a = false, "zeroed_branches"_a = false);
  module.def(
      "start",
      [](const std::string& recipe, const Stream& stream, const std::string& role, bool is_fixed,
         double input_rms, std::int64_t position) {
        const Site site{named<Role>("role", dyt_role_name, role), is_fixed, input_rms, position};
        const Start start = starting_values(recipe_named(recipe), stream, site);
        return std::pair(start.alpha, start.weight);
      },
      "recipe"_a, "stream"_a, "role"_a, "weight_is_fixed"_a = false, "input_rms"_a = 0.0,
      "position"_a = 0);
  module.def("stream_scale", [](const std::string& recipe, const Stream& stream) {
    return stream_scale(recipe_named(recipe), stream);
  });
  module.def("alpha_step", [](const Stream& stream, const std::string& role) {
    return alpha_step(stream, {.role = named<Role>("role", dyt_role_name, role)});
  });
  module.def("choose", [](const Stream& stream) {
    const Choice choice = choose_recipe(stream);
    return std::pair(std::string(dyt_recipe_name(static_cast<dyt_recipe>(choice.recipe))),
                     std::string(choice.reason));
  });
}

}  // namespace dyt::python
