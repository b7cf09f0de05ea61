#include "onnx/norm_sites.hpp"

#include <algorithm>
#include <cmath>

#include "onnx/refusal.hpp"

namespace dyt::onnx {
namespace {

constexpr float kUsualEpsilon = 1e-5F;

bool is_norm_operator(const Node& node) {
  return node.op_type().ends_with("Normalization") || node.op_type().ends_with("GroupNorm");
}

const Node* norm_inside(const Node& node) {
  for (const proto::AttributeProto& each : node.attribute()) {
    for (const Node& inner : each.g().node()) {
      if (is_norm_operator(inner) || inner.op_type() == "ReduceMean") return &inner;
      if (const Node* deeper = norm_inside(inner)) return deeper;
    }
  }
  return nullptr;
}

class NormFinder {
 public:
  explicit NormFinder(const Network& network) : network_(network), wiring_(network) {}

  NormSites find() {
    for (const Node& node : network_.nodes) {
      if (const Node* inner = norm_inside(node)) {
        refuse(
            "{} is inside {}. Export the model with no branches or loops, as Optimum's "
            "decoder_model.onnx is, and its decoder_model_merged.onnx is not",
            describe(*inner), describe(node));
      }
      if (is_norm_operator(node)) read_operator(node);
      if (node.op_type() == "Sqrt" || std::abs(exponent(&node)) == 0.5) read_spelt_out(node);
    }
    name_them();
    return std::move(sites_);
  }

 private:
  // Of a Pow. Otherwise 0.
  double exponent(const Node* node) const {
    if (node == nullptr || node->op_type() != "Pow") return 0;
    return network_.number(node->input(1)).value_or(0);
  }

  // A constant with one value, or one for each channel.
  std::optional<Vector> channels(const std::string& name, const NormSite& site) const {
    const std::optional<Tensor> values = network_.constant(name);
    const Shape& shape = network_.shape(site.input);
    if (!values || values->type != kFloat || values->shape.size() > shape.size()) return {};
    const auto all = values->as<float>();
    if (all.size() == 1) return Vector(shape.back(), all[0]);
    if (values->size() != shape.back() || values->shape.back() != shape.back()) return {};
    return Vector(all.begin(), all.end());
  }

  // What the node averages, if it keeps its axis. `is_last` becomes false for any other axis.
  std::optional<std::string> averaged(const Node* node, bool& is_last) const {
    if (node == nullptr || node->op_type() != "ReduceMean") return std::nullopt;
    Shape axes;
    if (const auto* listed = attribute(*node, "axes")) {
      axes.assign(listed->ints().begin(), listed->ints().end());
    } else if (const auto given = network_.constant(input_at(*node, 1))) {
      std::ranges::copy(given->as<Index>(), std::back_inserter(axes));
    }
    const Index last = std::ssize(network_.shape(node->input(0))) - 1;
    is_last = is_last && integer(*node, "keepdims", 1) == 1 && axes.size() == 1 &&
              (axes[0] == -1 || axes[0] == last);
    return node->input(0);
  }

  // The x of x - mean(x).
  std::optional<std::string> uncentred(const std::string& value, bool& is_last) const {
    const Node* difference = wiring_.writer(value, "Sub");
    if (difference == nullptr) return std::nullopt;
    const auto x = averaged(wiring_.writer(difference->input(1)), is_last);
    return x == difference->input(0) ? x : std::nullopt;
  }

  void skip(const Node& node, std::string reason) {
    sites_.skipped.push_back({name_of(node), std::move(reason)});
  }

  std::optional<NormSite> start(const Node& node, const std::string& x, bool is_centred, double eps,
                                bool is_last) {
    const Shape& shape = network_.shape(x);
    if (!is_last || shape.size() < 2 || shape.back() < 1) {
      skip(node, "it does not normalise the last axis alone");
    } else if (network_.type(x) != kFloat) {
      skip(node, "it computes in " + name_of(network_.type(x)));
    } else {
      const Index width = shape.back();
      return NormSite{
          "", name_of(node), x, "", {0, is_centred, eps, Vector(width, 1), Vector(width)}};
    }
    return std::nullopt;
  }

  void read_operator(const Node& node) {
    if (!is_one_of(node,
                   {"LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"})) {
      if (node.op_type() != "LpNormalization")
        skip(node, "DyT is no stand-in for " + node.op_type());
      return;
    }
    const Index axis = integer(node, "axis", -1);
    const bool is_last = axis == -1 || axis == std::ssize(network_.shape(node.input(0))) - 1;
    std::optional<NormSite> site =
        start(node, node.input(0), node.op_type() == "LayerNormalization",
              real(node, "epsilon", kUsualEpsilon), is_last);
    if (!site) return;
    for (int place = 1; place < node.output_size(); ++place) {
      if (!wiring_.readers(node.output(place)).empty() || wiring_.is_output(node.output(place))) {
        return skip(node, "its mean or its deviation is read too");
      }
    }
    const auto weight = channels(input_at(node, 1), *site);
    const auto bias = input_at(node, 2).empty() ? site->norm.bias : channels(node.input(2), *site);
    if (!weight || !bias) return skip(node, "its weight or bias is no constant for each channel");
    site->name = node.input(1);
    site->output = node.output(0);
    site->norm.weight = *weight;
    site->norm.bias = *bias;
    finish(std::move(*site));
  }

  // From the root of mean(d * d) + eps, where d is x or x - mean(x), to d divided by it.
  void read_spelt_out(const Node& root) {
    std::string variance = root.input(0);
    double eps = 0;
    if (const Node* sum = wiring_.writer(variance, "Add")) {
      const int place = network_.number(sum->input(0)) ? 0 : 1;
      if (const auto added = network_.number(sum->input(place))) {
        eps = *added;
        variance = sum->input(1 - place);
      }
    }
    bool is_last = true;
    const auto squares = averaged(wiring_.writer(variance), is_last);
    const Node* square = squares ? wiring_.writer(*squares) : nullptr;
    if (square == nullptr) return;
    const bool is_product = square->op_type() == "Mul" && square->input(0) == square->input(1);
    if (exponent(square) != 2 && !is_product) return;
    const std::string& signal = square->input(0);
    const auto centred_input = uncentred(signal, is_last);
    const auto site =
        start(root, centred_input.value_or(signal), centred_input.has_value(), eps, is_last);
    if (!site) return;

    // Some code subtracts the mean twice over.
    const auto is_signal = [&](const std::string& value) {
      return value == signal ||
             (centred_input && uncentred(value, is_last) == centred_input && is_last);
    };
    const std::size_t before = sites_.found.size();
    for (const Node* quotient : quotients(root.output(0), exponent(&root) < 0, is_signal)) {
      // Norms with the same input may share all but their weights.
      const std::vector<const Node*>& readers = wiring_.readers(quotient->output(0));
      const auto weighs = [&](const Node* reader) {
        return reader->op_type() == "Mul" &&
               channels(other_input(*reader, quotient->output(0)), *site);
      };
      NormSite each = *site;
      each.output = quotient->output(0);
      if (readers.size() < 2 || !std::ranges::all_of(readers, weighs)) {
        finish(std::move(each));
        continue;
      }
      for (const Node* reader : readers) {
        NormSite own = each;
        absorb(own, *reader);
        finish(std::move(own));
      }
    }
    if (sites_.found.size() == before) skip(root, "it is spelt out in a way that is not known");
  }

  std::vector<const Node*> quotients(
      const std::string& sigma, bool is_inverse,
      const std::function<bool(const std::string&)>& is_signal) const {
    std::vector<const Node*> found;
    for (const Node* reader : wiring_.readers(sigma)) {
      const bool divides = reader->op_type() == "Div" && reader->input(1) == sigma;
      if (reader->op_type() == "Reciprocal" ||
          (divides && network_.number(reader->input(0)) == 1)) {
        std::ranges::copy(quotients(reader->output(0), !is_inverse, is_signal),
                          std::back_inserter(found));
      } else if ((is_inverse ? reader->op_type() == "Mul" : divides) &&
                 is_signal(other_input(*reader, sigma))) {
        found.push_back(reader);
      }
    }
    return found;
  }

  // Takes in a reader that multiplies by a constant, or adds one.
  bool absorb(NormSite& site, const Node& reader) const {
    if (!is_one_of(reader, {"Mul", "Add"})) return false;
    const std::string& name = other_input(reader, site.output);
    const std::optional<Vector> values = channels(name, site);
    if (!values) return false;
    for (std::size_t c = 0; c < values->size(); ++c) {
      if (reader.op_type() == "Add") {
        site.norm.bias[c] += (*values)[c];
      } else {
        site.norm.weight[c] *= (*values)[c];
        site.norm.bias[c] *= (*values)[c];
      }
    }
    if (site.name.empty()) site.name = name;
    site.output = reader.output(0);
    return true;
  }

  void finish(NormSite site) {
    while (const Node* reader = wiring_.only_reader(site.output)) {
      if (!absorb(site, *reader)) break;
    }
    sites_.found.push_back(std::move(site));
  }

  // Until now each has its weight's name, which several may share.
  void name_them() {
    std::map<std::string, int> counts;
    for (const NormSite& site : sites_.found) ++counts[site.name];
    std::set<std::string> taken;
    for (NormSite& site : sites_.found) {
      const bool tells = counts[site.name] == 1 && site.name.ends_with(".weight");
      site.name = tells ? site.name.substr(0, site.name.rfind('.')) : site.node;
      if (!taken.insert(site.name).second) site.name = site.output;
    }
    std::ranges::stable_sort(sites_.found, std::less(),
                             [&](const NormSite& site) { return wiring_.writer(site.output); });
  }

  const Network& network_;
  const Wiring wiring_;
  NormSites sites_;
};

}  // namespace

NormSites find_norms(const Network& network) { return NormFinder(network).find(); }

}  // namespace dyt::onnx
