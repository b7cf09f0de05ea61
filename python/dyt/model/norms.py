"""Finds a model's norms, with each one's kind and role and whether a DyT can replace it."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from dyt.layer import DyT
from dyt.model.batches import keyword_inputs
from dyt.model.recognition import Behaviour, Recogniser, narrows_dtype
from dyt.model.tracing import Tracer
from dyt.model.weight_readers import attribute_read_by

NOT_RUN = "it did not run; pass example_inputs that reach it"
_NAMED_ONLY = Behaviour("other", (), obstacle="despite its name, it does not act as a plain norm")
_OUTSIDE_THE_EVIDENCE = {
    "batchnorm": "DyT in place of BatchNorm lost accuracy in the paper (ResNet-50: 76.2 to 68.9)",
    "groupnorm": "no published result covers GroupNorm",
    "instancenorm": "no published result covers InstanceNorm",
    "query_key": "no published result covers query/key norms",
    "stem": "the authors keep the norms of a convolutional stem",
}


@dataclass(frozen=True, eq=False)
class Norm:
    """One normalisation module of a model."""

    names: tuple[str, ...]  # every path at which it is registered
    module: nn.Module = field(repr=False)
    kind: str  # "layernorm", "rmsnorm", "batchnorm", "groupnorm", "instancenorm" or "other"
    role: str
    normalized_shape: tuple[int, ...]
    channels_first: bool
    eps: float
    skip_reason: str | None  # None if it is converted by default
    convertible: bool  # whether a DyT could stand in for it at all
    _behaviour: Behaviour = field(repr=False)
    _neighbour: Tensor = field(repr=False)  # gives the dtype and device

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def weight(self) -> Tensor | None:
        """What multiplies the normalised input: 1 + the parameter, where the module does so."""
        weight = self._values(self._behaviour.weight)
        return None if weight is None else weight + self._behaviour.weight_offset

    @property
    def bias(self) -> Tensor | None:
        return self._values(self._behaviour.bias)

    def weight_and_bias(self) -> tuple[Tensor, Tensor]:
        """Flat, in float32 and on the CPU. Ones and zeros stand for those that it lacks."""
        ones = torch.ones(math.prod(self.normalized_shape), device="cpu")
        weight, bias = self.weight, self.bias
        return (
            ones if weight is None else weight.flatten().to(ones),
            0 * ones if bias is None else bias.flatten().to(ones),
        )

    @property
    def dtype(self) -> torch.dtype:
        return self._neighbour.dtype

    @property
    def can_be_fitted(self) -> bool:
        """Whether `probe` and `calibrate` take it. `convert` takes those with no `skip_reason`.

        The two differ in query/key norms and stems. No recipe has evidence for starting those,
        but a fit needs none: it is checked against the trained model.
        """
        return self.convertible and self.kind in ("layernorm", "rmsnorm")

    @property
    def parameter_names(self) -> dict[str, str]:
        """Maps "weight" and "bias" to the module's own names for them, such as "gamma"."""
        names = {"weight": self._behaviour.weight, "bias": self._behaviour.bias}
        return {ours: theirs for ours, theirs in names.items() if theirs is not None}

    def _values(self, name: str | None) -> Tensor | None:
        if name is None:
            return None
        return self.module.get_parameter(name).detach().reshape(self.normalized_shape)


@dataclass
class Survey:
    norms: list[Norm]
    tracer: Tracer


def find_norms(model: nn.Module, example_inputs: Mapping[str, Any] | None = None) -> list[Norm]:
    """Lists the model's distinct norms, in order of execution where traced. Changes nothing."""
    return survey(model, example_inputs).norms


def survey(model: nn.Module, example_inputs: Mapping[str, Any] | None) -> Survey:
    example_inputs = keyword_inputs(model, example_inputs)
    recognise = Recogniser()
    behaviours = recognise_all(model, recognise)
    watched = [*behaviours, *(m for m in model.modules() if isinstance(m, DyT))]
    tracer = Tracer(watched)
    if example_inputs is not None:
        tracer.run_example(model, example_inputs)
    elif behaviours:
        tracer.run_made_up(model)

    paths: dict[nn.Module, list[str]] = {module: [] for module in behaviours}
    for name, module in model.named_modules(remove_duplicate=False):
        if module in paths:
            paths[module].append(name)
    _align_repeated_blocks(tracer.roles, paths)
    norms = []
    for module in dict.fromkeys([*tracer.calls, *behaviours]):
        if module in behaviours:
            calls = tracer.calls.get(module, [])
            behaviour = behaviours[module]
            if calls and behaviour.kind in ("layernorm", "rmsnorm"):
                # One class may choose its axis by the rank of its input.
                behaviour = recognise(module, len(calls[0].shape)) or behaviour
            norms.append(_describe(model, module, paths[module], behaviour, tracer))
    return Survey(norms, tracer)


def recognise_all(
    model: nn.Module, recogniser: Recogniser | None = None
) -> dict[nn.Module, Behaviour]:
    """The innermost modules that normalise: a wrapper round a norm stays as it is."""
    found: dict[nn.Module, Behaviour] = {}
    recognise = recogniser or Recogniser()

    def visit(module: nn.Module) -> bool:
        if isinstance(module, DyT) or module in found:
            return True
        if any([visit(child) for child in module.children()]):  # noqa: C419 (visit them all)
            return True
        behaviour = recognise(module)
        if behaviour is None and type(module).__name__.endswith(("LayerNorm", "RMSNorm")):
            behaviour = _NAMED_ONLY  # A name converts nothing, but the user will look for it.
        if behaviour is not None:
            found[module] = behaviour
        return behaviour is not None

    visit(model)
    return found


def _align_repeated_blocks(roles: dict[nn.Module, str], paths: dict[nn.Module, list[str]]) -> None:
    """Labels the last block's closing norm a post-norm, if it is one in the other blocks."""
    place = {
        module: re.sub(r"\.\d+(?=\.)", ".*", f".{names[0]}") for module, names in paths.items()
    }
    post_norms = {place[m] for m in paths if roles.get(m) == "post_norm"}
    for module in paths:
        if roles.get(module) in ("final", "transition") and place[module] in post_norms:
            roles[module] = "post_norm"


def _describe(
    model: nn.Module, module: nn.Module, names: list[str], behaviour: Behaviour, tracer: Tracer
) -> Norm:
    calls = tracer.calls.get(module, [])
    widths = {call.shape[1 if behaviour.channels_first else -1] for call in calls if call.shape}
    shape = behaviour.shape
    if behaviour.weight is None and len(shape) <= 1 and widths:
        shape = (max(widths),)
    role = tracer.roles.get(module, "unknown")
    obstacle = next(_obstacles(model, module, names, behaviour, tracer), None)
    if obstacle is None and len(widths) > 1:
        obstacle = f"it is used at several widths, {sorted(widths)}"
    if obstacle is None and not shape:
        obstacle = "its width is unknown; pass example_inputs that reach it"
    reason = (
        obstacle or _OUTSIDE_THE_EVIDENCE.get(behaviour.kind) or _OUTSIDE_THE_EVIDENCE.get(role)
    )
    if reason is None and not calls and module in tracer.covered:
        reason = NOT_RUN
    if behaviour.kind == "batchnorm":
        reason = _OUTSIDE_THE_EVIDENCE["batchnorm"] + (f"; {obstacle}" if obstacle else "")
    return Norm(
        names=tuple(names),
        module=module,
        kind=behaviour.kind,
        role=role,
        normalized_shape=shape,
        channels_first=behaviour.channels_first,
        eps=behaviour.eps,
        skip_reason=reason,
        convertible=obstacle is None,
        _behaviour=behaviour,
        _neighbour=nearest_parameter(model, names[0]),
    )


def _obstacles(
    model: nn.Module, module: nn.Module, names: list[str], behaviour: Behaviour, tracer: Tracer
) -> Iterator[str]:
    """Reasons why a DyT in this place would crash or compute something else."""
    calls = tracer.calls.get(module, [])
    if behaviour.obstacle:
        yield behaviour.obstacle
    if module is model:
        yield "it is the whole model, which cannot be replaced in place; use dyt.DyT itself"
    if any(call.input_count > 1 for call in calls) or (behaviour.optional_inputs and not calls):
        second = next(iter(behaviour.optional_inputs), "such as a gate")
        yield f"it takes a second input ({second}), which DyT would drop"
    accepted = inspect.signature(DyT.forward).parameters
    for keyword in (k for call in calls for k in call.keywords if k not in accepted):
        yield f"it is called with the keyword {keyword}, which DyT does not take"
    if module in tracer.read_from_outside:
        yield "other code reads its weight or bias, and would go on normalising with it"
    for parent, _, child in (name.rpartition(".") for name in names):
        if attribute := attribute_read_by(model.get_submodule(parent), child):
            yield f"its parent reads its {attribute}, and could go on normalising with it"
    changes_dtype = any(call.changes_dtype for call in calls) and not torch.is_autocast_enabled()
    if changes_dtype and not narrows_dtype(module, behaviour.shape):
        yield "it also narrows the dtype, and DyT returns that of its input"


def nearest_parameter(model: nn.Module, name: str) -> Tensor:
    """A floating-point parameter of the named module, or else of the closest one around it."""
    while True:
        for parameter in model.get_submodule(name).parameters():
            if parameter.is_floating_point():
                return parameter
        if not name:
            return torch.empty(0)
        name = name.rpartition(".")[0]


def normalised(norm: Norm, rows: Tensor) -> Tensor:
    """The norm's output for rows of tokens, before its weight and bias."""
    normalise = nn.functional.layer_norm if norm.kind == "layernorm" else nn.functional.rms_norm
    return normalise(rows, rows.shape[-1:], eps=norm.eps)
