"""What a model holds once its residual streams carry each token's scale, besides its DyTs.

The layout is plain JSON, so that a checkpoint's record can keep it. Its names are relative to the
module that holds it. docs/reference/stored-formats.md has its fields.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from dyt.edits.entrance import (
    BASIS,
    CHECKED,
    TABLE,
    StreamEntrance,
    offset_for,
    sigma_of,
    with_first_argument,
)
from dyt.layer import DyT
from dyt.model.dummy_inputs import is_library_model

LAYOUT = "dyt_carrier"
EXIT, AIM = "dyt_exit", "dyt_aim"
REFERENCE = -3  # In a stream that is `measuring`, the channel that holds the offset alone.
_ROWS = 4096


class Weights(TypedDict):
    """The names of a linear layer's parameters, or a lookup table's."""

    weight: str
    transposed: bool  # stored as inputs x outputs
    bias: str | None


class _FromVersion4(TypedDict, total=False):
    form: str  # "pre_norm" or "post_norm". Without it, the stream is as version 3 stored it.
    added: dict[str, int]  # by the weight of a writer: how many neurons its block gained
    counts: list[list[int]]  # for each of `norms`: of the writers of its input, and of its readers
    tables: list[str]


class StreamLayout(_FromVersion4):
    norms: list[str]  # those that became DyT, in order of execution
    kept: list[str]
    has_exit: bool  # false if the last norm is kept
    measuring: bool
    centred: bool
    eps: float
    readers: list[Weights]
    writers: list[Weights]
    gates: dict[str, list[Weights]]  # by the weight of a writer that sees the offset: what feeds it
    entrance: str | None


class Layout(TypedDict):
    dtype: str  # the narrowest that it can run in
    streams: list[StreamLayout]


class StreamBasis(nn.Module):
    """The stream holds encode @ x + offset * direction, and decode gives the original's x back.

    It is a submodule of the stream's first DyT, and has only the buffers that its stream needs.
    """

    def __init__(
        self, like: Tensor, norms: list[nn.Module], shapes: Mapping[str, tuple[int, ...]]
    ) -> None:
        super().__init__()
        self.norms = norms  # for dyt.restore_norms; in a list, so that they are no submodules
        for name, shape in shapes.items():
            self.register_buffer(name, like.new_zeros(shape))


class Entrance:
    """The entrance of a stream of patches or frames, as version 3 of the record stored it."""

    def __init__(self, layer: DyT, centred: bool, eps: float) -> None:
        self.layer, self.centred, self.eps = layer, centred, eps

    def __call__(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return with_first_argument(self.enter, args, kwargs)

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
    return offset_for(sigma_of(x, eps) * alpha * gain, alpha, shift)


def leave(layer: nn.Module, args: Any, output: Tensor) -> Any:
    """A forward hook that takes the last DyT's output back to the original's basis.

    A head could absorb this, but `last_hidden_state` would then be in the wrong basis.
    """
    return getattr(layer, EXIT)(output)


def attach(
    model: nn.Module, layout: Layout, originals: Mapping[str, nn.Module], part: str = ""
) -> dict[nn.Module, Layout]:
    """Adds each stream's modules and hooks, with no values yet. The DyTs must be in place.

    `originals` has the norm that each DyT replaced, by name. It needs no values. Returns the layout
    for each part that is a model by itself, as a base model is, so that it can be used alone.
    A stream of version 3 goes to the `part` that was converted, since it changed the head too.
    """
    owned: dict[nn.Module, Layout] = {}
    for stream in layout["streams"]:
        owner = owner_of(model, paths_in(stream)) if "form" in stream else part
        _attach_stream(model, stream, [originals[name] for name in stream["norms"]], owner)
        own = owned.setdefault(model.get_submodule(owner), layout | {"streams": []})
        own["streams"].append(renamed_stream(stream, functools.partial(_inside, owner)))
    return owned


def _attach_stream(
    model: nn.Module, stream: StreamLayout, norms: list[nn.Module], owner: str
) -> None:
    first, last = (model.get_submodule(stream["norms"][place]) for place in (0, -1))
    assert isinstance(first, DyT)
    like = first.get_parameter("weight").detach()
    first.add_module(BASIS, StreamBasis(like, norms, _buffers(model, stream, len(like))).eval())
    block = first if stream["entrance"] is None else model.get_submodule(stream["entrance"])
    if "form" in stream:
        tables = list(map(model.get_submodule, stream["tables"]))
        entrance = StreamEntrance(first, stream["centred"], stream["eps"], tables)
        block.register_forward_pre_hook(entrance, with_kwargs=True)
        model.get_submodule(owner).register_forward_pre_hook(entrance.forget)
        for table in tables:
            table.register_forward_hook(entrance.look_up, with_kwargs=True)
    elif block is not first:
        hook = Entrance(first, stream["centred"], stream["eps"])
        block.register_forward_pre_hook(hook, with_kwargs=True)
    for norm in map(model.get_submodule, stream["kept"]):
        norm.register_buffer(AIM, like.new_ones(3))  # a DyT's alpha, gain and shift
        norm.register_forward_pre_hook(KeptNorm(first, stream["measuring"], stream["eps"]))
    if stream["has_exit"]:
        options: Any = {"device": like.device, "dtype": like.dtype}
        last.add_module(EXIT, nn.utils.skip_init(nn.Linear, len(like), len(like), **options).eval())
        last.register_forward_hook(leave, prepend=True)


def _buffers(model: nn.Module, stream: StreamLayout, width: int) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {"encode": (width, width)}
    if stream["kept"] or "form" not in stream:
        shapes |= {"decode": (width, width), "direction": (width,)}
    if stream.get("form") == "post_norm":  # These are for dyt.restore_norms alone.
        shapes = dict.fromkeys(("scales", "weights", "biases"), (len(stream["norms"]), width))
    if "form" in stream:
        shapes["aim"] = (3,)
    for number, table in enumerate(stream.get("tables", ())):
        shapes[f"{TABLE}{number}"] = (len(model.get_parameter(f"{table}.weight")), CHECKED + 2)
    return shapes


def renamed_stream(stream: StreamLayout, rename: Callable[[str], str]) -> StreamLayout:
    """A copy with other paths for its modules and parameters."""

    def change(value: Any, field: str) -> Any:
        if isinstance(value, list):
            return [change(item, field) for item in value]
        if isinstance(value, dict) and field in ("gates", "added"):
            return {rename(name): change(item, "") for name, item in value.items()}
        if isinstance(value, dict):
            return {name: change(item, name) for name, item in value.items()}
        return rename(value) if isinstance(value, str) and field != "form" else value

    return change(stream, "")  # type: ignore[no-any-return]


def paths_in(stream: StreamLayout) -> list[str]:
    paths: dict[str, str] = {}
    renamed_stream(stream, lambda path: paths.setdefault(path, path))
    return list(paths)


def owner_of(model: nn.Module, paths: list[str]) -> str:
    """The innermost model of a library that has all these paths, or else the model itself."""
    owner = paths[0]
    while owner := owner.rpartition(".")[0]:
        is_around = all(f"{path}.".startswith(f"{owner}.") for path in paths)
        if is_around and is_library_model(model.get_submodule(owner)):
            break
    return owner


def _inside(owner: str, path: str) -> str:
    return path.removeprefix(owner).removeprefix(".")


def set_parameter(module: nn.Module, name: str, values: Tensor) -> None:
    """Puts a new parameter in the old one's place. A linear layer's sizes follow its weight."""
    old = module.get_parameter(name)
    setattr(module, name, nn.Parameter(values, old.requires_grad))
    if name == "weight" and values.shape != old.shape:
        sizes = ("out_features", "in_features") if isinstance(module, nn.Linear) else ("nx", "nf")
        vars(module).update(zip(sizes, values.shape, strict=True))


def resize_blocks(model: nn.Module, stream: StreamLayout, sign: int) -> None:
    """Gives the feed-forward blocks their added neurons, as zeros; or with -1 takes them away."""

    def resize(name: str, axis: int, count: int) -> None:
        path, _, own = name.rpartition(".")
        values = model.get_parameter(name).detach().movedim(axis, -1)
        values = nn.functional.pad(values, (0, count)).movedim(-1, axis)
        set_parameter(model.get_submodule(path), own, values.contiguous())

    for writer in stream["writers"]:
        if count := sign * stream.get("added", {}).get(writer["weight"], 0):
            resize(writer["weight"], int(not writer["transposed"]), count)
            for feeder in stream["gates"][writer["weight"]]:
                resize(feeder["weight"], int(feeder["transposed"]), count)
                resize(str(feeder["bias"]), 0, count)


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
