"""Folds the two scalars that are easy to miss in a checkpoint: embedding scales, and `gain`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from dyt.common.torch_internals import children_of, forward_hooks_of, parameters_of
from dyt.edits.embedding_scale import ATTRIBUTE, KEY, hook_of, settle_scales
from dyt.edits.fold_guards import mark_folded
from dyt.edits.scaled_tables import declared_input, remove_scale
from dyt.layer import DyT
from dyt.model.checking import Trial
from dyt.model.readers import Findings
from dyt.model.regions import ParameterMap, is_ordinary
from dyt.model.weight_readers import weight_reader


def gain_obstacles(model: nn.Module, name: str) -> Iterator[str]:
    """Yields the reasons why the named DyT's gain cannot become its weight."""
    if type(model.get_submodule(name)).forward is not DyT.forward:
        yield "its layer has a forward of its own"
    if reader := weight_reader(model, name, values_only=False):
        yield f"{reader} reads the layer's weight"


def fold_gain(layer: DyT) -> None:
    """The weight is frozen, as the gain was."""
    assert layer.gain is not None
    layer.weight = nn.Parameter(layer.gain.expand(layer.normalized_shape).clone(), False)
    layer.gain, layer.elementwise_affine = None, True


def scale_obstacles(
    model: nn.Module, name: str, findings: Findings, trials: Sequence[Trial]
) -> Iterator[str]:
    """Yields the reasons why the named table cannot absorb its scale. Take only the first."""
    table = model.get_submodule(name)
    weight, hook = parameters_of(table).get("weight"), hook_of(table)
    if weight is None or not is_ordinary(weight) or "base_layer" in name.split("."):
        yield "the table is parametrised, quantised or under an adapter"
    assert weight is not None
    own = f"{name}.weight".lstrip(".")
    for region in ParameterMap(model).regions(weight):
        if region.name != own:
            yield f"the table is tied to {region.name}"
    # A base model's checkpoint also loads under a head, which would take the scaled table.
    owners = (getattr(m, "config", None) for m in model.modules() if declared_input(m) is table)
    if any(getattr(config, "tie_word_embeddings", False) for config in owners):
        yield "the config ties the table to the output layer of any head"
    if not (readers := findings.callers_reading(own)):
        yield "the table did not run on the example"
    if readers != {table} or weight_reader(model, name, values_only=True):
        yield "other code reads the table"
    if next(iter(forward_hooks_of(table).values()), None) is not hook or any(
        (other := hook_of(m)) and other.is_borrowed and other.scale is children_of(table)[ATTRIBUTE]
        for m in model.modules()
    ):
        yield "a hook comes before the scale, or another table shares it"
    if getattr(table, "max_norm", None) is not None or not _is_linear(table, trials):
        yield "the table's output is not proportional to its weight"
    if (weight.detach().abs().max().float() * table.get_parameter(KEY).detach()).half().isinf():
        yield f"{own} would overflow in float16"


def _is_linear(table: nn.Module, trials: Sequence[Trial]) -> bool:
    """Whether doubling the weight, which rounds nothing, doubles the output of a real call."""
    if type(table).forward is nn.Embedding.forward and "forward" not in vars(table):
        return True
    calls: list[tuple[Any, Any]] = []
    for trial in trials:
        with trial.calling() as call:
            table.register_forward_pre_hook(lambda _, *given: calls.append(given), with_kwargs=True)
            call()
            for args, kwargs in calls[:1]:
                once = table.forward(*args, **kwargs)
                table.weight = nn.Parameter(2 * table.get_parameter("weight"))
                return torch.equal(table.forward(*args, **kwargs), 2 * once)
    return False


def fold_scale(model: nn.Module, table: nn.Module) -> None:
    """Gives the table a new weight. Each row is what the lookup and the scale gave."""
    # A scale that is still to be chosen follows from the token table as it is now.
    settle_scales(model.modules())
    old = table.get_parameter("weight")
    table.weight = nn.Parameter(table.get_submodule(ATTRIBUTE)(old), old.requires_grad)
    remove_scale(model, table)
    mark_folded(table)
