"""What distillation trains in a model with a carried scale: each writer's share of the offset.

A step on the weights themselves would let the offset, which is many times the signal, leak into it.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from dyt.edits.carried import REFERENCE, StreamLayout, Weights, layouts_in, matrix_of
from dyt.edits.entrance import BASIS


class OffsetRow:
    """Moves a writer's weight along the offset's direction alone, in units of what it has there."""

    def __init__(self, part: nn.Module, stream: StreamLayout, writer: Weights) -> None:
        weight, matrix = part.get_parameter(writer["weight"]), matrix_of(part, writer).detach()
        self.parameters, self._is_transposed = {"weight": weight}, writer["transposed"]
        basis = part.get_submodule(f"{stream['norms'][0]}.{BASIS}")
        self._direction = getattr(basis, "direction", matrix.new_ones(len(matrix)))
        row = (matrix[REFERENCE] if stream["measuring"] else matrix.mean(dim=0)).float()
        self._unit = row.abs().median().expand_as(row).clone()
        # Added neurons have a scale of their own, and their weights are well determined.
        self._unit[len(row) - stream.get("added", {}).get(writer["weight"], 0) :] = 0
        self._applied = torch.zeros_like(row)
        self.moves = {"weight": torch.zeros_like(row, requires_grad=True)}

    def _as_matrix(self, values: Tensor) -> Tensor:
        return values.T if self._is_transposed else values

    def pull_gradients(self) -> None:
        weight = self.parameters["weight"]
        if weight.grad is not None:
            along = self._direction.to(weight) @ self._as_matrix(weight.grad)
            self.moves["weight"].grad, weight.grad = self._unit * along.float(), None

    @torch.no_grad()
    def push_values(self) -> None:
        matrix, move = self._as_matrix(self.parameters["weight"]), self.moves["weight"]
        step = self._unit * (move - self._applied)
        matrix.addr_(self._direction.to(matrix), step.to(matrix))
        self._applied.copy_(move)


def offset_rows(model: nn.Module) -> list[OffsetRow]:
    """Empty if the model has no carried scale. Lookup tables, which have no bias, are left out."""
    return [
        OffsetRow(part, stream, writer)
        for part, layout in layouts_in(model).items()
        for stream in layout["streams"]
        for writer in stream["writers"]
        if writer["bias"] and matrix_of(part, writer).requires_grad
        # In a post-norm stream, only feed-forward blocks write an offset.
        if stream.get("form") != "post_norm" or writer["weight"] in stream["added"]
    ]
