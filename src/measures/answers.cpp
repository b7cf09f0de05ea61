#include "measures/answers.hpp"

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>
#include <string_view>
#include <utility>

namespace dyt::measures {
namespace {

constexpr std::int64_t kLongestAnswer = 30;

bool is_one_of(char letter, std::string_view letters) {
  return letters.find(letter) != std::string_view::npos;
}

}  // namespace

TagSet::TagSet(std::span<const std::string> names) {
  std::map<std::string, std::int64_t> types{{"O", -1}};
  // A tagger of one type of entity may name its classes by the prefix alone.
  const bool has_one_type = std::ranges::count(names, "B") > 0;
  for (const std::string& name : names) {
    const bool is_prefix = has_one_type && name.size() == 1 && name != "O";
    const bool has_prefix = is_prefix || (name.size() > 2 && is_one_of(name[1], "-_"));
    const char prefix = has_prefix ? name[0] : 'I';
    const auto type =
        types.emplace(is_prefix ? "" : name.substr(has_prefix ? 2 : 0), std::ssize(types)).first;
    tags_.push_back({type->second, is_one_of(prefix, "BSU"), is_one_of(prefix, "ELSU")});
  }
}

std::vector<Span> TagSet::entities(std::span<const std::int64_t> choices) const {
  std::vector<Span> found;
  bool is_open = false;
  for (std::int64_t word = 0; word < std::ssize(choices); ++word) {
    const Tag& tag = tags_.at(choices[word]);
    if (is_open && !tag.begins && tag.type == found.back().type) {
      found.back().last = word;
    } else if (tag.type >= 0) {
      found.push_back({word, word, tag.type});
    }
    is_open = tag.type >= 0 && !tag.ends;
  }
  return found;
}

Span likeliest_span(std::span<const float> starts, std::span<const float> ends,
                    std::span<const bool> allowed) {
  Span best;
  float highest = -std::numeric_limits<float>::infinity();
  for (std::int64_t first = 0; first < std::ssize(starts); ++first) {
    const std::int64_t stop = std::min<std::int64_t>(first + kLongestAnswer, std::ssize(starts));
    for (std::int64_t last = first; last < stop && allowed[last]; ++last) {
      if (starts[first] + ends[last] > highest) {
        highest = starts[first] + ends[last];
        best = {first, last};
      }
    }
  }
  return best;
}

std::int64_t edit_distance(std::span<const std::int64_t> from, std::span<const std::int64_t> to) {
  std::vector<std::int64_t> costs(to.size() + 1);  // of reaching each start of `to`
  std::iota(costs.begin(), costs.end(), 0);
  for (const std::int64_t word : from) {
    std::int64_t diagonal = costs[0]++;
    for (std::size_t i = 1; i < costs.size(); ++i) {
      const std::int64_t substituted = diagonal + (word == to[i - 1] ? 0 : 1);
      diagonal = std::exchange(costs[i], std::min({substituted, costs[i] + 1, costs[i - 1] + 1}));
    }
  }
  return costs.back();
}

}  // namespace dyt::measures
