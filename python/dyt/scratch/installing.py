"""Puts a plan's layers and embedding scales into a model."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import nn

from dyt.edits.embedding_scale import ATTRIBUTE, EmbeddingScale
from dyt.edits.replacement import make_dyt, swap
from dyt.edits.scaled_parameters import Place, Shadow, add_parameter_scale, shadows_of
from dyt.edits.scaled_tables import add_scales
from dyt.layer import DyT
from dyt.scratch.plans import Plan, Row


def install(model: nn.Module, planned: Plan, squash: str) -> None:
    layers = {row.name: _build(row, squash) for row in planned.taken}
    _keep_ties(planned.taken, layers)
    swap(model, layers)
    install_scales(model, planned.embedding_scales, planned.parameter_scales)


def install_scales(
    model: nn.Module, tables: Mapping[str, float | None], parameters: Mapping[Place, float | None]
) -> None:
    """Adds those that the model lacks."""
    add_scales(model, tables)
    for place, start in parameters.items():
        present = shadows_of(model.get_submodule(place.reader))
        if all(shadow.parameter != place.parameter for shadow in present):
            add_parameter_scale(model, place, start, model.get_submodule(next(iter(tables))))


def set_scales(
    model: nn.Module, tables: Mapping[str, float | None], parameters: Mapping[Place, float | None]
) -> None:
    """Also starts those that the model has again."""
    install_scales(model, tables, parameters)
    paths = {f"{table}.{ATTRIBUTE}": start for table, start in tables.items()}
    for place, start in parameters.items():
        paths[f"{place.reader}.{Shadow(place.parameter).scale_name}".removeprefix(".")] = start
    starts = {model.get_submodule(path): start for path, start in paths.items()}
    for scale in model.modules():
        if isinstance(scale, EmbeddingScale):
            scale.init_scale = starts.get(scale, 1.0) or scale.init_scale
            scale.reset_parameters()


def _build(row: Row, squash: str) -> DyT:
    assert row.alpha is not None
    layer = make_dyt(row.norm, alpha=row.alpha, squash=squash)
    layer.alpha_step = row.alpha_step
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
