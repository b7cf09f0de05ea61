// Goes down one residual stream, and holds its values as the converted model would have them.
#pragma once

#include <utility>
#include <vector>

#include "convert/work.hpp"

namespace dyt::converter {

class StreamFit {
 public:
  StreamFit(Work& work, graph::Stream stream) : work_(work), stream_(std::move(stream)) {}
  virtual ~StreamFit() = default;

  // Called at each of the stream's norms in turn.
  void visit(Passes& passes, const Stop& stop);
  // Throws Unsuitable unless every norm was visited.
  void finish() const;

 protected:
  // What a norm hands on.
  struct Output {
    Matrix rows;                     // for the original's layers after it
    std::optional<Affine> estimate;  // which gives those from the DyT's output, for its readers
  };

  // Each brings `x_` to the input of the stage's norms.
  virtual void enter(Passes& passes, const Stop& stop) = 0;
  virtual void write(Passes& passes, const Stop& stop) = 0;
  // Fits one norm of the stage. In a post-norm stream it leaves its DyT's output in `x_`.
  virtual Output replace(Passes& passes, const Stop& stop) = 0;
  // Called when the readers of the stage before have been rewritten.
  virtual void after_readers() {}

  [[nodiscard]] const graph::Stage& stage() const { return stream_.stages[stage_]; }
  [[nodiscard]] bool is_last_stage() const { return stage_ + 1 == stream_.stages.size(); }
  // The original's input of this stage. Its passes run only if this is called.
  const Matrix& original(Passes& passes, const Stop& stop);

  Work& work_;
  const graph::Stream stream_;
  std::size_t stage_ = 0;
  Matrix x_;
  Vector importance_;
  // The norms of the stage before, with their estimates. A reader may be the next writer too, and
  // is refitted as that first.
  std::vector<std::pair<const graph::StreamNorm*, Affine>> waiting_;

 private:
  void rewrite_waiting_readers();

  std::size_t norm_ = 0;  // in the stage
  Matrix original_;
};

}  // namespace dyt::converter
