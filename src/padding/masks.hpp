// A batch's padding masks, and the ways in which one may lie over the tokens of a tensor.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace dyt::padding {

using Index = std::int64_t;
using Shape = std::vector<Index>;  // of a tensor's tokens, without its channels
using Flags = std::vector<bool>;   // true at real tokens, in row-major order

struct Mask {
  enum class Stream : std::uint8_t { only, encoder, decoder };

  std::string name;
  Index examples = 0;
  Index positions = 0;
  Flags real;
  Stream stream = Stream::only;
};

// Which axes of the tokens are a mask's examples and positions.
struct Layout {
  enum class Form : std::uint8_t {
    start,        // Tokens that the model adds come after the mask's.
    end,          // They come before them.
    frames,       // The mask counts a recording's samples, and the layers count frames.
    by_example,   // One axis has all the positions of one example after another.
    by_position,  // It has all the examples of one position after another.
  };

  std::string mask;
  Index examples = 0;
  Index positions = 0;
  Form form = Form::start;

  bool operator==(const Layout&) const = default;
};

struct Placed {
  Layout layout;
  Flags real;
};

// The named mask over this many frames, if the model can say what that is.
using Frames = std::function<std::optional<Flags>(const std::string&, Index)>;

class Masks {
 public:
  // Those of the batch's masks that have padding.
  explicit Masks(std::vector<Mask> masks, Frames frames = nullptr)
      : masks_(std::move(masks)), frames_(std::move(frames)) {}

  [[nodiscard]] const std::vector<Mask>& all() const { return masks_; }
  [[nodiscard]] const Mask& of(const Layout& layout) const;

  // Nothing if the sizes do not allow this layout.
  [[nodiscard]] std::optional<Flags> flags(const Layout& layout, const Shape& shape,
                                           bool added_are_real = true) const;
  // Each layout that the sizes allow.
  [[nodiscard]] std::vector<Placed> layouts(const Shape& shape) const;
  [[nodiscard]] bool adds_tokens(const Layout& layout, const Shape& shape) const;

  // For the tokens of a model's output, which are its decoder's if it `decodes`.
  [[nodiscard]] std::optional<Flags> of_output(const Shape& shape, bool decodes,
                                               bool is_batch_first) const;

 private:
  std::vector<Mask> masks_;
  Frames frames_;
};

}  // namespace dyt::padding
