// Rescales a DyT that runs again on what it gave before, as in ALBERT.
//
// Its gain compounds from call to call, so a fit to each call's input is not enough: a few percent
// too much or too little decides the size of the output. So the gain is found with the layers in
// place.
#pragma once

#include <set>

#include "convert/work.hpp"

namespace dyt::converter {

// Afterwards, over all their calls together, these layers give outputs of their norms' size.
void rescale_repeated_layers(Work& work, const std::set<ModuleId>& repeated);

}  // namespace dyt::converter
