// A front end for the converter in plain C++: a stack of ReLU blocks, and its forward pass.
#pragma once

#include <cmath>
#include <map>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "convert/convert.hpp"
#include "graph_builder.hpp"

namespace dyt::converter::test {

inline constexpr Index kChannels = 24;

inline Matrix through(const Affine& layer, const Matrix& x) {
  Matrix y(x.rows(), layer.weight.rows());
  for (Index i = 0; i < y.rows(); ++i) {
    for (Index j = 0; j < y.columns(); ++j) y[i][j] = layer.bias[j] + dot(x[i], layer.weight[j]);
  }
  return y;
}

inline Matrix layer_norm(const Matrix& x) {
  Matrix y = x.copy();
  for (Index i = 0; i < y.rows(); ++i) {
    shift(y[i], -sum(y[i]) / kChannels);
    scale(y[i], 1 / std::sqrt(mean_square(y[i])));
  }
  return y;
}

// Their sigmas differ by about a third.
inline Matrix tokens_of_many_sizes(Index count, unsigned seed) {
  std::mt19937 random(seed);
  std::lognormal_distribution<float> size(0, 0.3F);
  Matrix x = Matrix::gaussian(count, kChannels, random);
  for (Index i = 0; i < count; ++i) scale(x[i], size(random));
  return x;
}

// Norm i is followed by the layers 2i and 2i + 1, which are also their weights' ids.
struct Stack {
  bool is_post_norm = false;
  std::vector<Affine> layers;

  [[nodiscard]] Matrix neurons(std::size_t block, const Matrix& y) const {
    Matrix h = through(layers[2 * block], y);
    for (Index i = 0; i < h.rows(); ++i) {
      for (float& value : h[i]) value = std::max(value, 0.0F);
    }
    return h;
  }

  // The next norm's input, from one norm's input and output.
  [[nodiscard]] Matrix next(std::size_t block, const Matrix& x, const Matrix& y) const {
    Matrix sum = through(layers[2 * block + 1], neurons(block, y));
    sum.add(is_post_norm ? y : x);
    return sum;
  }
};

class ToyPasses final : public Passes {
 public:
  ToyPasses(const Stack& stack, const std::vector<Norm>& norms, const Matrix& tokens)
      : stack_(stack), norms_(norms), x_(tokens), original_(tokens) {}

  std::optional<Stop> advance() override {
    if (stops_ == norms_.size()) return std::nullopt;
    if (stops_ > 0) {
      neurons_ = stack_.neurons(stops_ - 1, y_);
      x_ = stack_.next(stops_ - 1, x_, y_);
      original_ = stack_.next(stops_ - 1, original_, layer_norm(original_));
    }
    y_ = layer_norm(x_);
    return Stop{norms_[stops_++].module, true, x_.rows(), x_.rows() / 8, x_.rows()};
  }
  void input(const Matrix& rows) override { rows.assign(x_); }
  void original_input(const Matrix& rows) override { rows.assign(original_); }
  void operand(ParameterId, bool, const Matrix& rows) override { rows.assign(neurons_); }
  Vector sensitivities() override { return {}; }
  void set_layer(ModuleId, const Dyt& layer) override { y_ = squashed(layer, x_); }
  void set_output(const Matrix& rows) override { y_ = rows; }

  static Matrix squashed(const Dyt& layer, const Matrix& x) {
    Matrix y = x.copy();
    for (Index i = 0; i < y.rows(); ++i) {
      for (Index c = 0; c < kChannels; ++c) {
        const double t = std::tanh(double{layer.alpha} * x[i][c] + layer.shift);
        y[i][c] = static_cast<float>(layer.weight[c] * t + layer.bias[c]);
      }
    }
    return y;
  }

 private:
  const Stack& stack_;
  const std::vector<Norm>& norms_;
  Matrix x_, original_, y_, neurons_;
  std::size_t stops_ = 0;
};

class ToyModel final : public Model {
 public:
  Stack original, converted;
  Matrix tokens = tokens_of_many_sizes(1500, 0);

  ToyModel(bool is_post_norm, int blocks, unsigned seed) : original{is_post_norm, {}} {
    std::mt19937 random(seed);
    graph::NodeId x = builder_.input();
    for (int i = 0; i < blocks; ++i) {
      const std::string name = std::to_string(i);
      builder_.enter("block" + name, x);
      const graph::NodeId y = builder_.norm("norm" + name, x);
      x = builder_.leave(builder_.add(is_post_norm ? y : x, builder_.feed_forward(name, y)));
      for (int half = 0; half < 2; ++half) {
        original.layers.push_back(
            {Matrix::gaussian(kChannels, kChannels, random), Vector(kChannels)});
        original.layers.back().weight.scale(0.15F);
      }
    }
    builder_.output(builder_.norm("last", x));
    builder_.add_biases();
    for (const ModuleId module : builder_.norms) {
      norms_.push_back({module, true, 0, Vector(kChannels, 1), Vector(kChannels), false, true});
    }
    converted = original;
  }

  [[nodiscard]] const graph::Graph& graph() const override { return builder_.graph; }
  [[nodiscard]] const std::vector<Norm>& norms() const override { return norms_; }
  std::unique_ptr<Passes> start(Batches, const std::vector<graph::Stream>&) override {
    return std::make_unique<ToyPasses>(original, norms_, tokens);
  }
  void read(ParameterId id, const Matrix& values) override {
    const std::size_t count = original.layers.size();
    const Affine& layer = original.layers[id % count];
    values.assign(std::cmp_less(id, count) ? layer.weight : Matrix::of_row(layer.bias));
  }
  void write(ParameterId, const Matrix&) override { throw std::logic_error("it has no gains"); }
  void write(const graph::Linear& layer, const Affine& values) override {
    converted.layers.at(layer.weight) = values;
  }

 private:
  graph::test::Builder builder_{kChannels};
  std::vector<Norm> norms_;
};

}  // namespace dyt::converter::test
