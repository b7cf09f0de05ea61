// Recognises the layers around a stream: linear layers, lookup tables and feed-forward blocks.
#pragma once

#include <optional>
#include <string>

#include "graph/dataflow.hpp"
#include "graph/graph.hpp"
#include "graph/streams.hpp"

namespace dyt::graph {

// If the node multiplies by a matrix that is a whole parameter, and adds at most another.
std::optional<Linear> as_linear(const Dataflow& flow, NodeId node);

// Why a node that `as_linear` accepts cannot get another weight and bias, if it cannot.
std::optional<std::string> obstacle_to_refitting(const Dataflow& flow, NodeId node);

std::optional<Table> as_table(const Dataflow& flow, NodeId node);

// The block that ends in this linear layer, if it can be given more neurons.
std::optional<FeedForward> block_before(const Dataflow& flow, NodeId writer);

}  // namespace dyt::graph
