"""Recognises a LayerNorm or RMSNorm by running a copy of the module, whatever its class."""

from __future__ import annotations

import contextlib
import copy
import inspect
import math
import types
import warnings
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from dyt.common.errors import trying_input
from dyt.common.torch_internals import (
    BUFFERS,
    CHILDREN,
    PARAMETERS,
    BatchNorm,
    Convolution,
    InstanceNorm,
    buffers_of,
    children_of,
    parameters_of,
)

Shape = tuple[int, ...]

_TORCH_KINDS = {BatchNorm: "batchnorm", InstanceNorm: "instancenorm", nn.GroupNorm: "groupnorm"}
_NEVER_NORMS = (nn.Linear, nn.Embedding, Convolution, nn.ModuleList, nn.Sequential)
_WIDTH_ATTRIBUTES = ("normalized_shape", "dim", "hidden_size", "num_features", "num_channels")
_LARGEST_PROBED_MATRIX = 1 << 16
_STAND_IN_WIDTH = 12
_SPREAD = 30.0  # of the probe: large enough to make any usual eps negligible
_FUSED = "it does more than normalise, scale and shift (a fused activation?), and DyT would not"


@dataclass(frozen=True)
class Behaviour:
    """What a norm computes: (`weight` + `weight_offset`) * normalise(x) + `bias`."""

    kind: str
    shape: Shape  # empty if the module takes any width
    channels_first: bool = False
    weight: str | None = None
    weight_offset: float = 0.0
    bias: str | None = None
    obstacle: str | None = None  # why no DyT can stand in for the module
    optional_inputs: tuple[str, ...] = ()
    eps: float = 0.0


class Recogniser:
    """Recognises norms, with one test run for each distinct configuration of a class."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Behaviour | None] = {}

    def __call__(self, module: nn.Module, rank: int | None = None) -> Behaviour | None:
        """Returns None unless `module` normalises. `rank` is that of its real input, if known."""
        if not could_be_norm(module):
            return None
        key = (fingerprint(module), rank)
        if key not in self._known:
            with isolated_on_cpu():
                self._known[key] = _recognise(module, rank)
        return self._known[key]


@contextlib.contextmanager
def isolated_on_cpu() -> Iterator[None]:
    """For test runs of a copy: on the CPU, seeded, silent, and free of the caller's modes."""
    with (
        torch.device("cpu"),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=[]),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        yield


def memory_format(norm: nn.Module, shape: Shape) -> str | None:
    """The format in which a norm hands on every image; None if that follows the input's."""
    if len(shape) != 1 or not could_be_norm(norm):
        return None
    with isolated_on_cpu():
        twin, x = randomised_copy(norm), torch.randn(2, *shape, 3, 5, dtype=torch.float32)
        outputs = [_run(twin, x), _run(twin, x.contiguous(memory_format=torch.channels_last))]
    for name, kind in (
        ("channels_last", torch.channels_last),
        ("contiguous", torch.contiguous_format),
    ):
        if all(y is not None and y.is_contiguous(memory_format=kind) for y in outputs):
            return name
    return None


def narrows_dtype(norm: nn.Module, shape: Shape) -> bool:
    """Whether a norm with float16 weights returns float16 for a float32 input, as T5's does."""
    if not could_be_norm(norm):
        return False
    with isolated_on_cpu():
        twin = randomised_copy(norm)
        own = parameters_of(twin)
        own.update({name: p.half() for name, p in own.items() if p is not None})
        with trying_input():  # It may refuse mixed dtypes.
            y = twin.forward(torch.ones(1, *shape, dtype=torch.float32))
            return isinstance(y, Tensor) and y.dtype == torch.float16
    return False


def could_be_norm(module: nn.Module) -> bool:
    if isinstance(module, (*_NEVER_NORMS, torch.jit.ScriptModule)):
        return False
    for tensor in _tensors(module):
        if nn.parameter.is_lazy(tensor):
            return False
        is_matrix = sum(size > 1 for size in tensor.shape) > 1
        is_large = tensor.numel() > _LARGEST_PROBED_MATRIX
        if is_matrix and is_large and not hasattr(module, "normalized_shape"):
            return False
    return not any(isinstance(inner, _NEVER_NORMS[:3]) for inner in module.modules())


def _tensors(module: nn.Module) -> Iterator[Tensor]:
    yield from module.parameters()
    yield from module.buffers()


def fingerprint(module: nn.Module) -> tuple[object, ...]:
    def describe(value: object) -> Hashable:
        if isinstance(value, (bool, int, float, str, tuple, list, torch.dtype, type(None))):
            return repr(value)
        return id(getattr(value, "__func__", value))

    settings = tuple((k, describe(v)) for k, v in vars(module).items() if not k.startswith("_"))
    shapes = tuple((name, p.shape) for name, p in module.named_parameters())
    return type(module), settings, shapes, tuple(map(fingerprint, module.children()))


def randomised_copy(module: nn.Module) -> nn.Module:
    """A CPU copy with random parameters and no hooks.

    Default values would hide `1 + weight` and the bias.
    """
    twin = copy.copy(module)
    state = vars(twin)
    for name, value in list(state.items()):
        if "hooks" in name and isinstance(value, dict):
            state[name] = type(value)()
        elif isinstance(value, types.MethodType) and value.__self__ is module:
            state[name] = types.MethodType(value.__func__, twin)
    if "_old_forward" in state:  # accelerate's wrapper, which is bound to the original
        state["forward"] = state["_old_forward"]

    def random(like: Tensor) -> Tensor:
        return torch.rand(like.shape, dtype=torch.float32) + 0.5

    def constant(like: Tensor) -> Tensor:
        if like.is_meta:
            return torch.ones(like.shape, dtype=torch.float32)
        return like.to("cpu", torch.float32 if like.is_floating_point() else None, copy=True)

    state["training"] = False
    state[PARAMETERS] = {k: p if p is None else random(p) for k, p in parameters_of(module).items()}
    state[BUFFERS] = {k: b if b is None else constant(b) for k, b in buffers_of(module).items()}
    state[CHILDREN] = {
        k: m if m is None else randomised_copy(m) for k, m in children_of(module).items()
    }
    return twin


def _run(twin: nn.Module, x: Tensor, *more: Tensor) -> Tensor | None:
    with trying_input():  # A rejection means that the module takes another layout.
        y = twin.forward(x.clone(), *more)
        return y.float() if isinstance(y, Tensor) and y.shape == x.shape else None
    return None


def _close(a: Tensor | None, b: Tensor | None) -> bool:
    return a is not None and b is not None and torch.allclose(a, b, rtol=2e-3, atol=2e-3)


def _declared_shape(module: nn.Module) -> Shape:
    parameters = sorted(module.parameters(), key=Tensor.numel)
    for name in _WIDTH_ATTRIBUTES[: 1 if parameters else None]:
        value = getattr(module, name, None)
        sizes = tuple(value) if isinstance(value, (tuple, list)) else (value,)
        is_axis = name == "dim" and isinstance(value, int) and value < 4
        is_shape = sizes and not is_axis and all(isinstance(n, int) and n > 0 for n in sizes)
        if is_shape and (not parameters or math.prod(sizes) == parameters[-1].numel()):
            return sizes
    return tuple(size for size in parameters[-1].shape if size > 1) if parameters else ()


def _probes(shape: Shape, rank: int | None) -> Iterator[tuple[bool, Tensor]]:
    """Yields test inputs, with channels last and first.

    No other axis is as long as the features, and none is missing: on two axes GroupNorm(1) is a
    LayerNorm.
    """
    batch, *others = [size for size in (2, 3, 5, 4, 7, 6, 9, 8) if size not in shape]
    for extra in (1, 2, 3) if rank is None else (max(rank - len(shape) - 1, 0),):
        layouts = {False: (batch, *others[:extra], *shape), True: (batch, *shape, *others[:extra])}
        for channels_first, sizes in layouts.items():
            if not channels_first or len(shape) == 1:
                yield channels_first, (torch.randn(sizes, dtype=torch.float32) + 0.7) * _SPREAD


def _recognise(module: nn.Module, rank: int | None) -> Behaviour | None:
    twin = randomised_copy(module)
    for base, kind in _TORCH_KINDS.items():
        if isinstance(module, base):
            return _describe_torch_norm(twin, base, kind)
    try:
        _, *extras = inspect.signature(twin.forward).parameters.values()
    except (TypeError, ValueError):
        return None
    named = tuple(p.name for p in extras if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    shape = _declared_shape(module)
    inexact = None
    for channels_first, x in _probes(shape or (_STAND_IN_WIDTH,), rank):
        y = _run(twin, x)
        if y is not None and (found := _match(twin, x, y, shape, channels_first)):
            return replace(found, optional_inputs=named, eps=_eps(twin, x, channels_first))
        if inexact is None and named and _is_scale_free(twin, x, torch.randn_like(x)):
            reason = f"it takes a second input ({named[0]}), which DyT would drop"
            inexact = Behaviour("other", shape, channels_first, obstacle=reason)
        if inexact is None and _is_scale_free(twin, x):
            inexact = Behaviour("other", shape, channels_first, obstacle=_FUSED)
    return inexact


def _eps(twin: nn.Module, x: Tensor, channels_first: bool) -> float:
    """The norm's eps: its attribute, or else an estimate from its output on a tiny input."""
    for name, value in vars(twin).items():
        if "eps" in name and isinstance(value, float):
            return value
    axis, faint = 1 if channels_first else -1, 1e-4
    unit = (x - x.mean(axis, keepdim=True)) / x.std(axis, correction=0, keepdim=True)
    rest, weak, strong = (_run(twin, unit * scale) for scale in (0, faint, _SPREAD))
    if rest is None or weak is None or strong is None:
        return 0.0
    ratio = ((strong - rest).norm() / (weak - rest).norm()).nan_to_num(1, 1).clamp(min=1)
    return float(f"{faint**2 * (ratio.item() ** 2 - 1):.2g}")


def _is_scale_free(twin: nn.Module, x: Tensor, *more: Tensor) -> bool:
    x = x / _SPREAD * 2  # On large inputs softmax and tanh would pass too.
    y = _run(twin, x, *more)
    if not _close(y, _run(twin, 4 * x, *more)):
        return False
    nudged = _run(twin, x * (1 + 0.2 * torch.rand_like(x)), *more)  # rules out sign and constants
    return nudged is not None and not _close(y, nudged)


def _match(
    twin: nn.Module, x: Tensor, y: Tensor, shape: Shape, channels_first: bool
) -> Behaviour | None:
    features = shape or (_STAND_IN_WIDTH,)
    if channels_first:
        x, y = x.movedim(1, -1), y.movedim(1, -1)
    values = dict(twin.named_parameters())
    if len(values) > 2 or any(p.numel() != math.prod(features) for p in values.values()):
        return None
    values = {name: p.reshape(features) for name, p in values.items()}  # type: ignore[misc]
    first, second = [*values, None, None][:2]
    for kind, normalised in _normalisations(x, len(features)):
        for weight, bias in ((first, second), (second, first)):
            for offset in (0.0, 1.0) if weight else (0.0,):
                expected = normalised * (values[weight] + offset) if weight else normalised
                if _close(y, expected + values[bias] if bias else expected):
                    obstacle = "it has a bias but no weight" if bias and not weight else None
                    return Behaviour(kind, shape, channels_first, weight, offset, bias, obstacle)
    return None


def _normalisations(x: Tensor, feature_axes: int) -> Iterator[tuple[str, Tensor]]:
    # A weight for each head may go with statistics over the last axis alone.
    for count in {feature_axes, 1}:
        axes = tuple(range(-count, 0))
        centred = x - x.mean(axes, keepdim=True)
        yield "rmsnorm", x / x.square().mean(axes, keepdim=True).sqrt()
        for correction in (0, 1):
            yield "layernorm", centred / x.std(axes, correction=correction, keepdim=True)


def _describe_torch_norm(twin: nn.Module, base: type[nn.Module], kind: str) -> Behaviour:
    """Describes a BatchNorm, InstanceNorm or GroupNorm; a subclass may add to its `forward`."""
    width: int = vars(twin).get("num_features") or vars(twin)["num_channels"]
    is_plain = False
    for sizes in ((3,), (3, 5), (3, 5, 4)):
        x = torch.randn(2, width, *sizes, dtype=torch.float32)
        if (y := _run(twin, x)) is not None:
            is_plain = _close(y, base.forward(twin, x))
            break
    weight, bias = (
        name if parameters_of(twin).get(name) is not None else None for name in ("weight", "bias")
    )
    obstacle = None if is_plain else _FUSED
    return Behaviour(kind, (width,), True, weight, 0.0, bias, obstacle, eps=vars(twin)["eps"])
