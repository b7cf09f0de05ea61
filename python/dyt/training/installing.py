"""Puts a plan's layers and embedding scales into a model."""

from __future__ import annotations

import torch
from torch import nn

from dyt.layer import DyT
from dyt.surgery.replacement import make_dyt, swap
from dyt.surgery.scaled_tables import add_scales
from dyt.training.plans import Plan, Row


def install(model: nn.Module, planned: Plan, squash: str) -> None:
    layers = {row.name: _build(row, squash) for row in planned.taken}
    _keep_ties(planned.taken, layers)
    swap(model, layers)
    add_scales(model, planned.embedding_scales)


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
