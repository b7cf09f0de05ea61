"""What distillation trains in a model with a carried scale: each writer's share of the offset.

A step on the weights themselves would let the offset, which is many times the signal, leak into it.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from dyt.surgery.carried import BASIS, layouts_in, matrix_of


class OffsetRow:
    """Moves a writer's weight along the offset's direction alone, in units of what it has there."""

    def __init__(self, weight: nn.Parameter, is_transposed: bool, basis: nn.Module) -> None:
        self.parameters = {"weight": weight}
        self._is_transposed = is_transposed
        self._direction = basis.get_buffer("direction").to(weight.device)
        encode, decode = (basis.get_buffer(name).to(weight) for name in ("encode", "decode"))
        matrix = self._as_matrix(weight.detach())
        self._unit = float((matrix[0] - encode[0] @ decode @ matrix).abs().median())
        self._applied = torch.zeros_like(matrix[0], dtype=torch.float32)
        self.moves = {"weight": torch.zeros_like(self._applied, requires_grad=True)}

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
        OffsetRow(part.get_parameter(writer["weight"]), writer["transposed"], basis)
        for part, layout in layouts_in(model).items()
        for stream in layout["streams"]
        for basis in [part.get_submodule(f"{stream['norms'][0]}.{BASIS}")]
        for writer in stream["writers"]
        if writer["bias"] and matrix_of(part, writer).requires_grad
    ]
