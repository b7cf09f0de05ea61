#include "graph/residuals.hpp"

#include <algorithm>
#include <functional>
#include <iterator>
#include <optional>
#include <utility>
#include <vector>

#include "graph/outline.hpp"

namespace dyt::graph {
namespace {

constexpr Kinds kWork{kLinear, kAttends, Kind::norm, Kind::mixing};

Steps between(const Outline& outline, StepId skip, StepId end) {
  // Nothing older than the skip can be in the branch, which keeps each search inside its block.
  Steps recent = outline.before(end, [&](StepId step) { return step > skip; });
  recent.insert(end);
  return common(outline.after(skip, [&](StepId step) { return recent.contains(step); }), recent);
}

// The shortcut may be a projection, a gate or a mix of several streams.
std::optional<Residual> with_worked_shortcut(const Outline& outline, StepId total, StepId shortcut,
                                             StepId end) {
  if (!outline.is(shortcut, {kLinear, Kind::product, Kind::merge, Kind::mixing})) {
    return std::nullopt;
  }
  const std::vector<StepId>& starts = outline[shortcut].inputs;
  for (const StepId start : Steps(starts.begin(), starts.end())) {
    Steps branch = between(outline, start, end);
    if (outline.has(outline[start].readers, Kind::norm) && outline.has(branch, Kind::norm) &&
        outline.has(branch, kLinear)) {
      return Residual{total, start, std::move(branch)};
    }
    if (outline.is(start, Kind::norm) && outline.has(branch, Kind::attention)) {
      branch.insert(start);
      return Residual{total, outline[start].inputs[0], std::move(branch)};
    }
  }
  return std::nullopt;
}

std::optional<Residual> as_residual(const Outline& outline, StepId total) {
  const std::vector<StepId>& inputs = outline[total].inputs;
  if (!outline.is(total, Kind::add) || inputs.size() != 2) return std::nullopt;
  const auto [skip, end] = std::minmax(inputs[0], inputs[1]);
  const std::vector<StepId>& factors = outline[end].inputs;
  if (outline.is(end, Kind::merge) && std::ranges::count(factors, skip) > 0 &&
      outline.has(factors, Kind::norm)) {
    return std::nullopt;  // norm(x) * scale + shift, where both come from one modulation
  }
  if (Steps branch = between(outline, skip, end); outline.has(branch, kWork)) {
    return Residual{total, skip, std::move(branch)};
  }
  auto found = with_worked_shortcut(outline, total, inputs[0], inputs[1]);
  return found ? found : with_worked_shortcut(outline, total, inputs[1], inputs[0]);
}

// Whether this is a long skip connection around several blocks, as in a U-Net.
bool spans_blocks(const Outline& outline, const Residuals& all, const Residual& outer) {
  const auto ends_block = [&](StepId step) {
    const auto inner = all.by_total.find(step);
    return inner != all.by_total.end() && (outline.has(inner->second.branch, Kind::norm) ||
                                           outline.has(outline[step].readers, Kind::norm));
  };
  return std::ranges::count_if(outer.branch, ends_block) > 1;
}

}  // namespace

Residuals find_residuals(const Outline& outline) {
  Residuals found;
  std::vector<const Residual*> largest_first;
  for (StepId step = 0; step < outline.size(); ++step) {
    if (auto residual = as_residual(outline, step)) {
      found.skips.insert(residual->skip);
      largest_first.push_back(&(found.by_total[step] = std::move(*residual)));
    }
  }
  std::ranges::sort(largest_first, std::less(), [](const Residual* each) {
    return std::pair(-std::ssize(each->branch), each->total);
  });
  for (const Residual* residual : largest_first) {
    if (spans_blocks(outline, found, *residual)) continue;
    for (const StepId step : residual->branch) found.enclosing[step] = residual->total;
  }
  return found;
}

}  // namespace dyt::graph
