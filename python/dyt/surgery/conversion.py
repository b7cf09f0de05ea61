"""Carries out a plan."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from dyt.layer import DyT
from dyt.surgery.choices import Alpha, Selection
from dyt.surgery.planning import plan
from dyt.surgery.plans import Plan, Row
from dyt.surgery.record import update_records
from dyt.surgery.replacement import make_dyt, refuse_if_distributed, swap
from dyt.surgery.scaled_tables import add_scales
from dyt.surgery.survey import check_arguments

Model = TypeVar("Model", bound=nn.Module)

_log = logging.getLogger("dyt")


def convert(
    model: Model,
    example_inputs: Mapping[str, Any] | None = None,
    recipe: str = "auto",
    *,
    include: Selection = None,
    exclude: Selection = None,
    alpha: Alpha = None,
    squash: str = "tanh",
) -> Model:
    """Replaces the norms of a model that is to be trained from scratch, in place, and returns it.

    For a trained model use `dyt.calibrate`, which preserves its output. Convert before building
    the optimizer, DDP or FSDP. After an error the model is as it was, and a second call leaves
    converted layers alone. `dyt.plan` shows beforehand what will happen; the recipe that "auto"
    chose is also logged, at level INFO, to the logger "dyt".

    Args:
        example_inputs: Keyword arguments for one forward pass, which shows each norm's role.
            Most models of transformers and timm, and torch.nn's transformers, need none. Pass
            real, preprocessed data: "auto" measures the activations on it.
        recipe: "auto", "vision", "llm" or "llm-low-attention".
        include: Norms to convert that are left alone by default: a role ("query_key"), a kind
            ("batchnorm"), a glob for names, a list of those, or a function of a norm.
        exclude: Norms to leave alone, in the same forms. It wins over `include`.
        alpha: Starting values in place of the recipe's: a number, a dict by role, or a function
            of a norm that gives a number or None. Where it applies, the weight starts at 1.
        squash: As for `dyt.DyT`.

    Raises:
        ValueError: There is nothing to convert, or `example_inputs` is needed.
    """
    check_arguments(model, example_inputs)
    refuse_if_distributed(model)
    planned = plan(
        model, example_inputs, recipe, include=include, exclude=exclude, alpha=alpha, squash=squash
    )
    taken = [row for row in planned if row.reason is None]
    if not taken:
        if any(isinstance(module, DyT) for module in model.modules()):
            return model
        raise ValueError(_nothing_to_convert(model, planned))
    layers = {row.name: _build(row, squash) for row in taken}
    _keep_ties(taken, layers)
    for warning in planned.warnings:  # before any change, since a warning may be set to raise
        warnings.warn(warning, stacklevel=2)

    swap(model, layers)
    add_scales(model, planned.embedding_scales)
    update_records(model)
    summary = f"{len(taken)} of {len(planned)} norms became DyT, by the recipe {planned.recipe}."
    _log.info("%s", " ".join([summary, *planned.notes]))
    return model


def _build(row: Row, squash: str) -> DyT:
    assert row.alpha is not None
    layer = make_dyt(row.norm, alpha=row.alpha, squash=squash)
    if row.gain != 1:
        layer.start_at(row.alpha, row.gain)
    elif row.weight is not None and layer.weight is not None:
        layer.init_weight = row.weight
        with torch.no_grad():
            layer.weight.fill_(row.weight)
    return layer


def _keep_ties(rows: list[Row], layers: dict[str, DyT]) -> None:
    """Distinct norms that shared a parameter become DyTs that share it."""
    successors: dict[int, nn.Parameter] = {}
    for row in rows:
        for name, source in row.norm.parameter_names.items():
            old, layer = row.norm.module.get_parameter(source), layers[row.name]
            setattr(layer, name, successors.setdefault(id(old), layer.get_parameter(name)))


def _nothing_to_convert(model: nn.Module, planned: Plan) -> str:
    start = f"nothing to convert in {type(model).__name__}"
    if not planned.rows:
        return " ".join([f"{start}: no module of it is a LayerNorm or RMSNorm.", *planned.notes])
    examples = {row.reason: row.name or "the model" for row in reversed(planned.rows)}
    listed = "; ".join(f"{name}: {reason}" for reason, name in list(examples.items())[-3:])
    return (
        f"{start}: all {len(planned)} of its norms are left alone ({listed}). "
        "dyt.plan(model) lists them, and include= opts in"
    )
