// Attention in a form that survives rounding.
//
// A mask of minus infinity would stretch the scores' range until none of them had a code. So the
// mask becomes a factor m of 0 or 1, and the shares are m * softmax(m * (scores - floor)). A masked
// score is then one constant, far below each row's best, and its share is exactly 0.
#pragma once

#include "export/onnx_graph.hpp"

namespace dyt::exporting {

inline constexpr float kMasked = -1e4;  // and below: a score that a mask has switched off

// Finds the masks in a softmax's input, and takes them out of it.
class Masks {
 public:
  struct Rewritten {
    Value* scores;  // without their masks
    Values raised;  // what holds scores - floor
    Values shares;
  };

  explicit Masks(Graph& graph);

  // Call it on the softmaxes in the order in which they run.
  Rewritten rewrite(const Node& softmax, double floor);

 private:
  struct Parts {
    Value* finite;      // null if it is 0
    Values conditions;  // on which it is not masked
  };

  [[nodiscard]] bool is_masked(const Value* value) const;
  const Parts& parts_of(Value* value);
  Parts find_parts(Value* value);
  // As 0 or 1, in as few operators as an NPU needs. Null if it always holds.
  Value* factor_of(Value* condition);
  Value* find_factor(Value* condition);
  Value* product_of(Value* a, Value* b);

  Graph& graph_;
  std::set<const Value*> masked_;
  std::map<const Value*, Parts> parts_;
  std::map<const Value*, Value*> factors_;
};

}  // namespace dyt::exporting
