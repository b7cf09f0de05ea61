// What reads each norm's output and each parameter, and so whether a norm's weight and bias can be
// folded into the linear layers after it. Any operator that is not known to be harmless counts.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "graph/graph.hpp"

namespace dyt::graph {

class Dataflow;

// An affine map of a norm's output.
struct Product {
  ModuleId norm = 0;
  ModuleId caller = 0;
  std::vector<Region> weights;  // outputs x inputs (x kernel); one for each parameter it lies in
  std::optional<std::vector<Region>> biases;

  bool operator==(const Product&) const = default;
};

struct NormReaders {
  bool has_run = false;
  std::optional<std::string> obstacle;  // the first reader that is no product, or the like
  std::vector<Product> products;
  std::set<ModuleId> holders;  // whose own code held its output
};

// Gathered over several forward passes of one model, since other inputs may take other paths.
class Readers {
 public:
  // A front end's own reason why a parameter cannot be changed, if it has one.
  using Veto = std::function<std::optional<std::string>(ParameterId)>;

  explicit Readers(std::set<ModuleId> norms_with_bias);

  // Throws std::invalid_argument if it has other modules or parameters than the graphs before.
  void add(const Graph& graph);

  // An obstacle that no graph shows. The first for each norm counts.
  void refuse(ModuleId norm, std::string reason);

  NormReaders of(ModuleId norm) const;
  std::set<ModuleId> callers_reading(ParameterId parameter) const;

  // Why a product from `of` cannot take in its norm's weight and bias, if it cannot.
  std::optional<std::string> obstacle_to(const Product& product, const Veto& veto) const;

 private:
  struct Read {
    Region region;
    ModuleId caller = 0;
    std::optional<Product> product;  // that it was for

    bool operator==(const Read&) const = default;
  };

  void add_node(const Dataflow& flow, NodeId id);
  Product add_product(const Dataflow& flow, NodeId id, ModuleId norm);
  std::optional<std::string> obstacle_in(const Product& product, const std::vector<Region>& regions,
                                         const std::string& part, const Veto& veto) const;

  Graph model_;  // its modules and parameters alone
  std::set<ModuleId> norms_with_bias_;
  std::map<ModuleId, NormReaders> norms_;
  std::vector<std::vector<Read>> reads_;  // by parameter
};

}  // namespace dyt::graph
