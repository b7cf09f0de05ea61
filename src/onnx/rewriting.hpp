// Puts the converter's results into a network, in standard operators of its own opset.
#pragma once

#include "onnx/editor.hpp"
#include "onnx/front_end.hpp"

namespace dyt::onnx {

Network rewritten(const Subject& subject, const converter::Conversion& result, Written written);

// Returns x as a carried stream starts: in its basis, and with each token's offset.
std::string entered(Editor& editor, const Subject& subject, const converter::CarriedStream& carried,
                    const std::string& x);

// For a pre-norm stream whose DyTs are in place: its entrance, and a new offset at each kept norm.
void add_offsets(Editor& editor, const Subject& subject, const converter::CarriedStream& carried);

// Gives one linear layer its own new weight and bias.
void set_layer(Editor& editor, const Slot& slot, const converter::Affine& layer);

}  // namespace dyt::onnx
