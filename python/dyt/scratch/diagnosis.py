"""dyt.check: finds mistakes in a training setup that would raise no error."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dyt.common.dtypes import HALF_DTYPES
from dyt.common.modes import isolated_eval, overriding
from dyt.common.tables import some_of
from dyt.common.tensors import local_shard
from dyt.common.torch_internals import is_fsdp_managed, synchronised_parameters
from dyt.layer import DyT
from dyt.model.batches import Example, required_inputs
from dyt.model.measuring import COLLAPSED_SHARE, Reading, read_sample
from dyt.model.tracing import OFF_STREAM, Tracer, explaining_failure
from dyt.scratch.decay import added_modules

_DEAD_STD = 1e-4  # a stream starts at 0.02 or more
_FAINT_OUTPUT = 0.2
_MESSAGES = {
    "bypassed": "did not run in eval mode. Either a fused path computes a norm in its place, or "
    "example_inputs do not reach it",
    "not_finite": "has NaN or infinity in its input or its alpha",
    "saturated": "is saturated on most of its input, so little gradient gets back through it; "
    "start with the values of dyt.restart(model), or with a lower learning rate",
    "dead_signal": f"has an input whose std is below {_DEAD_STD:g}: the signal has died away "
    "before it. Keep alpha * weight near 1 on the residual stream, as recipe='auto' does",
    "start_undone": "hands on far less than its starting values were chosen for, as when the model "
    "is initialised after dyt.convert; call dyt.restart(model)",
    "not_in_optimizer": "is missing from the optimizer and will never move; build the optimizer "
    "after converting and sharding",
    "decayed": "has weight decay; build the optimizer from dyt.param_groups",
    "low_precision": "has a 16-bit alpha (bfloat16 or float16), in which an optimizer step rounds "
    "to nothing; keep the parameters in float32 and train under autocast",
    "not_synchronised": "was added after DDP or FSDP was built, so the ranks will drift apart; "
    "convert first, then distribute",
}


@dataclass(frozen=True)
class Finding:
    kind: str
    layers: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.kind}: {some_of(self.layers)}: it {_MESSAGES[self.kind]}"


class Findings(list[Finding]):
    """A list, empty if all is well, that prints a line a finding."""

    def __repr__(self) -> str:
        return "\n".join(map(str, self)) or "No problem found."


def check(
    model: nn.Module,
    example_inputs: Example,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
) -> Findings:
    """Finds mistakes in a training setup that would raise no error. It changes nothing.

    The model runs once, in eval mode. Under DDP or FSDP2, call it on every rank. These are the
    kinds of finding:

    - "bypassed": a DyT did not run. A fused path computes a norm in its place, or the inputs do
      not reach it.
    - "not_finite": its input or its alpha has NaN or infinity.
    - "saturated": `abs(alpha * x) > 2` on more than half of its input.
    - "dead_signal": it reads the residual stream, whose standard deviation is below 1e-4 there.
    - "start_undone": before training, it hands on far less than the recipe "auto" meant it to,
      as when your own initialisation ran after `dyt.convert`.
    - "low_precision": a step of the learning rate's size cannot change its 16-bit alpha. Without
      an optimizer, any 16-bit alpha counts.
    - "not_synchronised": it was added after DDP or FSDP2 was built.
    - "not_in_optimizer", "decayed": the optimizer lacks its parameters, or gives them weight decay.

    Args:
        model: A model with DyT layers.
        example_inputs: As for `dyt.convert`; best of real data.
        optimizer: The optimizer to check as well, or a list of all that train the model.

    Returns:
        A list of findings, empty if all is well. Each has a `kind` and the names of its `layers`,
        and printed says what to do.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: The model has no DyT, or is on the meta device.

    Examples:
        >>> import torch, dyt
        >>> model = torch.nn.Sequential(dyt.DyT(8), torch.nn.Linear(8, 2))
        >>> optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
        >>> [found.kind for found in dyt.check(model, {"input": torch.randn(4, 8)}, optimizer)]
        ['decayed']
    """
    inputs = required_inputs(model, example_inputs)
    is_many = isinstance(optimizer, (list, tuple))
    optimizers: Any = optimizer if is_many else [] if optimizer is None else [optimizer]
    for each in optimizers:
        if not hasattr(each, "param_groups"):
            raise TypeError(f"optimizer must be a torch optimizer, got {type(each).__name__}")
    modules = added_modules(model)
    layers = [module for module in modules.values() if isinstance(module, DyT)]
    if not layers:
        raise ValueError("the model has no DyT layer to check; call dyt.convert first")
    if any(layer.alpha.is_meta for layer in layers):
        raise ValueError("the model is on the meta device; materialise it before checking it")

    faults, alphas = _signal_faults(model, inputs, layers)
    for module in model.modules():  # FSDP2 keeps stand-ins for the parameters after a forward pass
        if hasattr(module, "reshard"):
            module.reshard()  # type: ignore[operator]
    faults += _optimizer_faults(list(modules.values()), optimizers, alphas)
    faults += [("not_synchronised", module) for module in _unsynchronised(model)]
    found = set(faults)
    named = {kind: tuple(n for n, m in modules.items() if (kind, m) in found) for kind in _MESSAGES}
    return Findings(Finding(kind, names) for kind, names in named.items() if names)


@contextlib.contextmanager
def _recording_inputs(layers: list[DyT]) -> Iterator[dict[DyT, Reading | None]]:
    """Records each DyT's input by wrapping `forward`: a hook would turn off the fused paths."""
    readings: dict[DyT, Reading | None] = {}

    def listen(layer: DyT, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        readings[layer] = read_sample(layer, x)
        return forward(x)

    forwards = {layer: functools.partial(listen, layer, layer.forward) for layer in layers}
    with overriding("forward", forwards), torch.compiler.set_stance("force_eager"):
        yield readings


def _signal_faults(
    model: nn.Module, inputs: Mapping[str, Any], layers: list[DyT]
) -> tuple[list[tuple[str, nn.Module]], dict[nn.Module, float]]:
    with _recording_inputs(layers) as heard, isolated_eval(model), explaining_failure(inputs):
        model(**inputs)
    readings = {layer: reading for layer, reading in heard.items() if reading is not None}
    faults: list[tuple[str, nn.Module]] = [("bypassed", x) for x in layers if x not in heard]
    faults += [("not_finite", x) for x, r in readings.items() if not r.is_finite]
    faults += [("saturated", x) for x, r in readings.items() if r.saturated > COLLAPSED_SHARE]
    faint = [layer for layer, reading in readings.items() if reading.std < _DEAD_STD]
    undone = [layer for layer, reading in readings.items() if _start_is_undone(layer, reading)]
    # Ranks must agree on a second forward pass, so there it always runs.
    if faint or undone or (torch.distributed.is_available() and torch.distributed.is_initialized()):
        tracer = Tracer(layers)
        tracer.run_example(model, inputs)
        roles = tracer.roles
        faults += [("dead_signal", x) for x in faint if roles.get(x) not in OFF_STREAM]
        # Behind a layer that closes a branch, as in Gemma 2, the stream starts faint by design.
        early = set(itertools.takewhile(lambda x: roles.get(x) != "branch_output", readings))
        undone = [x for x in undone if x in early and roles.get(x) not in OFF_STREAM]
        faults += [("start_undone", x) for x in undone]
    return faults, {layer: reading.alpha for layer, reading in readings.items()}


def _start_is_undone(layer: DyT, reading: Reading) -> bool:
    """The recipe "auto" hands on an rms of about 1, by a weight other than 1."""
    gain = layer.gain if layer.weight is None else local_shard(layer.weight)
    if layer.init_weight == 1 or gain is None or not gain.numel() or gain.min() != gain.max():
        return False
    if layer.weight is None and not math.isclose(reading.alpha, layer.init_alpha, rel_tol=0.01):
        return False  # It has trained.
    return abs(reading.alpha * float(gain.max())) * reading.std < _FAINT_OUTPUT


def _optimizer_faults(
    modules: list[nn.Module],
    optimizers: Sequence[Optimizer],
    alphas: dict[nn.Module, float],
) -> Iterator[tuple[str, nn.Module]]:
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    group_of = {id(parameter): group for group in groups for parameter in group["params"]}
    for module in modules:
        for name, parameter in module.named_parameters():
            if not parameter.requires_grad:
                continue
            group = group_of.get(id(parameter), {})
            if optimizers and not group:
                yield "not_in_optimizer", module
            if group.get("weight_decay"):
                yield "decayed", module
            if name == "alpha" and parameter.dtype in HALF_DTYPES:
                # An Adam step is at most about the rate, and must reach halfway to the next value.
                rate = float(group.get("initial_lr") or group.get("lr") or 0)
                binade = 2.0 ** (math.frexp(alphas.get(module, 0.5))[1] - 1)
                if rate <= binade * torch.finfo(parameter.dtype).eps / 2:
                    yield "low_precision", module


def _unsynchronised(model: nn.Module) -> Iterator[nn.Module]:
    for wrapper in model.modules():
        if isinstance(wrapper, nn.parallel.DistributedDataParallel):
            known = set(map(id, synchronised_parameters(wrapper)))
            for module in added_modules(wrapper).values():
                if any(p.requires_grad and id(p) not in known for p in module.parameters()):
                    yield module
        elif hasattr(wrapper, "reshard"):
            for module in added_modules(wrapper).values():
                if not is_fsdp_managed(module):
                    yield module
