"""Takes over a feed-forward block's least used neurons, so that the block can see the offset.

No reader sees the offset, so without them a wrong one could only fade as alpha shrinks.
"""

from __future__ import annotations

from torch import Tensor

from dyt._core import carrier
from dyt.post_training.carrier.basis import Basis
from dyt.post_training.carrier.streams import Writer


def free_neurons(writer: Writer, basis: Basis) -> Tensor:
    """Frees the least used neurons, and puts what they wrote on average into the bias."""
    mean, variance = basis.neurons[writer]
    matrix = writer.linear.matrix
    written = (basis.decode.to(matrix) @ matrix).square().sum(dim=0)
    chosen = (variance * written).topk(carrier.SPARE_NEURONS, largest=False).indices
    writer.linear.offsets.add_(matrix[:, chosen] @ mean[chosen].to(matrix))
    matrix[:, chosen] = 0
    return chosen


def wire(writer: Writer, neurons: Tensor, layer: carrier.Layer) -> None:
    """Each turns on at its own offset, so that their sum can be any smooth function of it."""
    assert writer.block is not None
    first, up, _ = writer.block
    slopes, biases = first.matrix.new_tensor(layer.hinges())
    first.matrix[neurons] = slopes[:, None] / first.matrix.shape[1]
    first.offsets[neurons] = biases
    if up:
        up.matrix[neurons], up.offsets[neurons] = 0, 1
