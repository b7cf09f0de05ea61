"""What a model holds once its residual streams carry each token's scale, besides its DyTs.

The layout is plain JSON, so that a checkpoint's record can keep it. Its names are relative to the
converted model.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from dyt.layer import DyT

LAYOUT = "dyt_carrier"
BASIS, EXIT, AIM = "dyt_basis", "dyt_exit", "dyt_aim"
REFERENCE = -3  # The measuring form's channel that holds the offset alone.
_ROWS = 4096


class Weights(TypedDict):
    """The names of a linear layer's parameters, or a lookup table's."""

    weight: str
    transposed: bool  # stored as inputs x outputs
    bias: str | None


class StreamLayout(TypedDict):
    norms: list[str]  # those that became DyT, in order of execution
    kept: list[str]
    has_exit: bool  # false if the last norm is kept
    measuring: bool
    centred: bool
    eps: float
    readers: list[Weights]
    writers: list[Weights]
    gates: dict[str, list[Weights]]  # by the weight of a writer with spare neurons: what feeds it
    entrance: str | None


class Layout(TypedDict):
    dtype: str  # the narrowest that it can run in
    streams: list[StreamLayout]


class StreamBasis(nn.Module):
    """The stream holds encode @ x + offset * direction, and decode gives the original's x back.

    It is a submodule of the stream's first DyT, and only an entrance needs it in a forward pass.
    """

    encode: Tensor
    decode: Tensor
    direction: Tensor

    def __init__(self, like: Tensor, norms: list[nn.Module]) -> None:
        super().__init__()
        self.norms = norms  # for dyt.restore_norms; in a list, so that they are no submodules
        for name in ("encode", "decode"):
            self.register_buffer(name, like.new_zeros(len(like), len(like)))
        self.register_buffer("direction", like.new_zeros(len(like)))


class Entrance:
    """A pre-hook that puts a block's input into the stream's basis, with the offset that it needs.

    Lookup tables hold their offsets. The scale of a patch or a frame is not linear in its input, so
    here it is measured: one sum of squares for the whole stream.
    """

    def __init__(self, layer: DyT, centred: bool, eps: float) -> None:
        self.layer, self.centred, self.eps = layer, centred, eps

    def __call__(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args:
            return (self.enter(args[0]), *args[1:]), kwargs
        name = next(iter(kwargs))
        return args, kwargs | {name: self.enter(kwargs[name])}

    def enter(self, x: Tensor) -> Tensor:
        layer: Any = self.layer
        basis = getattr(layer, BASIS)
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        wide = wide - wide.mean(dim=-1, keepdim=True) if self.centred else wide
        offset = _offset_for(wide, self.eps, layer.alpha, layer.weight[:1], layer.shift)
        stream: Tensor = nn.functional.linear(x, basis.encode) + offset * basis.direction
        return stream.to(x.dtype)


class KeptNorm:
    """The pre-hook of a norm that stays. It decodes the norm's input, and puts the offset right.

    The input is the residual stream itself, so a write to it reaches all the later blocks.
    """

    def __init__(self, first: DyT, is_measuring: bool, eps: float) -> None:
        self.first, self.is_measuring, self.eps = first, is_measuring, eps

    def __call__(self, norm: nn.Module, args: tuple[Tensor]) -> Tensor:
        (x,), basis = args, getattr(self.first, BASIS)
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        present = wide[..., REFERENCE, None] if self.is_measuring else wide.mean(-1, keepdim=True)
        signal = wide - present * basis.direction
        decoded = nn.functional.linear(signal.to(x.dtype), basis.decode)
        offset = _offset_for(decoded.to(wide.dtype), self.eps, *getattr(norm, AIM).to(wide.dtype))
        x.copy_(signal + offset * basis.direction)
        return decoded


def _offset_for(x: Tensor, eps: float, alpha: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    """What takes each token to where the DyT's slope is 1 / sigma."""
    sigma = (x.square().mean(dim=-1, keepdim=True) + eps).sqrt()
    return ((sigma * alpha * gain).clamp(min=1.04).sqrt().acosh() - shift) / alpha


def leave(layer: nn.Module, args: Any, output: Tensor) -> Any:
    """A forward hook that takes the last DyT's output back to the original's basis.

    A head could absorb this, but `last_hidden_state` would then be in the wrong basis.
    """
    return getattr(layer, EXIT)(output)


def attach(model: nn.Module, layout: Layout, originals: Mapping[str, nn.Module]) -> None:
    """Adds each stream's modules and hooks, with no values yet. The DyTs must be in place.

    `originals` has the norm that each DyT replaced, by name. It needs no values.
    """
    for stream in layout["streams"]:
        first, last = (model.get_submodule(stream["norms"][place]) for place in (0, -1))
        assert isinstance(first, DyT)
        like = first.get_parameter("weight").detach()
        norms = [originals[name] for name in stream["norms"]]
        first.add_module(BASIS, StreamBasis(like, norms).eval())
        if stream["entrance"] is not None:
            block = model.get_submodule(stream["entrance"])
            hook = Entrance(first, stream["centred"], stream["eps"])
            block.register_forward_pre_hook(hook, with_kwargs=True)
        for norm in map(model.get_submodule, stream["kept"]):
            norm.register_buffer(AIM, like.new_ones(3))  # a DyT's alpha, gain and shift
            norm.register_forward_pre_hook(KeptNorm(first, stream["measuring"], stream["eps"]))
        if not stream["has_exit"]:
            continue
        options: Any = {"device": like.device, "dtype": like.dtype}
        last.add_module(EXIT, nn.utils.skip_init(nn.Linear, len(like), len(like), **options).eval())
        last.register_forward_hook(leave, prepend=True)


def layouts_in(model: nn.Module) -> dict[nn.Module, Layout]:
    """Each part of the model that was converted with a carried scale."""
    return {module: vars(module)[LAYOUT] for module in model.modules() if LAYOUT in vars(module)}


def matrix_of(model: nn.Module, weights: Weights) -> Tensor:
    """Outputs x inputs: a view of the weight."""
    weight = model.get_parameter(weights["weight"])
    return weight.T if weights["transposed"] else weight


def transform(matrix: Tensor, by: Tensor, *, out: Tensor) -> None:
    """out = matrix @ by, in float64 and a few rows at a time. `out` may be `matrix`."""
    by = by.to(matrix.device, torch.float64)
    for rows, results in zip(matrix.split(_ROWS), out.split(_ROWS), strict=True):
        results.copy_(rows.double() @ by)
