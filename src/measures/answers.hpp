// Reads from a model's outputs the answers that its users read.
#pragma once

#include <compare>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace dyt::measures {

// The tokens from `first` to `last`, both included.
struct Span {
  std::int64_t first = 0;
  std::int64_t last = 0;
  std::int64_t type = 0;  // of an entity

  [[nodiscard]] std::int64_t size() const { return last - first + 1; }
  auto operator<=>(const Span&) const = default;  // NOLINT(modernize-use-nullptr): no pointer
};

// A tagger's classes, by their names: "O" outside an entity, and "B-PER", "I-PER" and the like
// inside one. The prefixes of the schemes IOB, IOBES and BILOU are known, and none is needed.
class TagSet {
 public:
  explicit TagSet(std::span<const std::string> names = {});

  [[nodiscard]] std::int64_t size() const { return std::ssize(tags_); }
  // In order. `choices` has a class for each word.
  [[nodiscard]] std::vector<Span> entities(std::span<const std::int64_t> choices) const;

 private:
  struct Tag {
    std::int64_t type;  // negative outside an entity
    bool begins;
    bool ends;
  };
  std::vector<Tag> tags_;
};

// The likeliest answer of up to 30 tokens in a row, all of which are `allowed`. The first token
// if there is none.
Span likeliest_span(std::span<const float> starts, std::span<const float> ends,
                    std::span<const bool> allowed);

// The fewest insertions, deletions and substitutions of words that turn one text into the other.
std::int64_t edit_distance(std::span<const std::int64_t> from, std::span<const std::int64_t> to);

}  // namespace dyt::measures
