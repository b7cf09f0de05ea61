"""The exact steps: the weights change, and what the model computes does not."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from dyt.analysis.norms import Norm
from dyt.hub.record import unshare_configs
from dyt.post_training.carrier.basis import Basis
from dyt.post_training.carrier.graph import Linear, Slot
from dyt.post_training.carrier.streams import Stream, Writer
from dyt.surgery.added_bias import add_bias
from dyt.surgery.carried import transform


def change_basis(stream: Stream, basis: Basis) -> None:
    """Afterwards each norm has to give its input divided by sigma, with no weight or bias."""
    for norm, readers in stream.readers.items():
        for reader, factor in readers:
            absorb_bias(reader, norm, factor)
            read_through(reader, bared(norm, basis.decode))
    for stage in stream.stages:
        for writer in stage.writers:
            write_through(writer.linear, absorb_gains(writer, basis.encode))
    # The fit writes to these.
    for stage in stream.stages[1:]:
        own_bias(stage.writers[0].linear)
    for writer in basis.neurons:
        assert writer.block is not None
        for linear in (writer.linear, *writer.block.layers):
            own_bias(linear)


def untie(model: nn.Module) -> None:
    """Keeps transformers from tying the output layer to the token table again, as on loading."""
    unshare_configs(model)
    for module in model.modules():
        if getattr(getattr(module, "config", None), "tie_word_embeddings", False):
            module.config.tie_word_embeddings = False  # type: ignore[union-attr]
        if "all_tied_weights_keys" in vars(module):
            vars(module)["all_tied_weights_keys"] = {}
    seen = set()
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter in seen:
                own(Slot(module, name))  # T5 has its table in three places.
            seen.add(parameter)


def bared(norm: Norm, decode: Tensor) -> Tensor:
    """The matrix that decodes the stream, and then applies the norm's weight."""
    return decode if norm.weight is None else norm.weight.to(decode)[:, None] * decode


def absorb_bias(reader: Linear, norm: Norm, factor: float) -> None:
    if norm.bias is not None:
        bias = own_bias(reader)
        moved = torch.empty(len(bias), 1, dtype=torch.float64, device=bias.device)
        transform(reader.matrix, factor * norm.bias.double()[:, None], out=moved)
        bias.copy_(bias.double() + moved[:, 0])


def read_through(reader: Linear, decode: Tensor) -> None:
    own(reader.weight)
    transform(reader.matrix, decode, out=reader.matrix)


def absorb_gains(writer: Writer, encode: Tensor) -> Tensor:
    """Gains that follow a writer, as in LayerScale, would not commute with the change of basis."""
    if (gains := writer.term.gains) is None:
        return encode
    scaled = encode * gains.values.to(encode)
    own(gains).fill_(1)
    return scaled


def write_through(writer: Linear, encode: Tensor) -> None:
    own(writer.weight)
    transform(writer.matrix.T, encode.T, out=writer.matrix.T)
    if writer.bias is not None:
        bias = own(writer.bias)[None]
        transform(bias, encode.T, out=bias)


def own(slot: Slot) -> Tensor:
    """Puts a copy in the parameter's place. That unties it, and leaves the old one for undoing."""
    old = slot.values
    setattr(slot.module, slot.name, nn.Parameter(old.detach().clone(), old.requires_grad))
    return slot.values


def own_bias(linear: Linear) -> Tensor:
    if linear.bias is not None:
        return own(linear.bias)
    if linear.weight.module.bias is None:
        add_bias(linear.weight.module)
    return linear.offsets
