"""Adam for a converted model, with every step relative to the size of what it moves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dyt.edits.carried import REFERENCE, StreamLayout, Weights, layouts_in, matrix_of
from dyt.edits.entrance import BASIS
from dyt.layer import DyT
from dyt.ops.alpha_steps import unlimited
from dyt.trained.distilling.objective import paired_layers, vocabulary_head

_MIN_VECTOR_SCALE = 0.1


class _Coordinates:
    """A DyT's parameters in units in which one learning rate suits them all.

    Fitted alphas span orders of magnitude, so alpha moves by its logarithm. The weight shrinks as
    alpha grows, so that alpha changes the curve's bend and leaves its slope at 0 alone.
    """

    def __init__(self, layer: DyT, norm: nn.Module) -> None:
        named = ((name, getattr(layer, name)) for name in ("alpha", "weight", "bias"))
        self.parameters = {name: p for name, p in named if p is not None and p.requires_grad}
        self.start = {name: p.detach().clone() for name, p in self.parameters.items()}
        self.moves = {n: torch.zeros_like(p, requires_grad=True) for n, p in self.start.items()}
        gain = getattr(norm, "weight", None)
        self._bias_unit = 1.0
        if isinstance(gain, Tensor) and not isinstance(norm, DyT):
            self._bias_unit = max(float(gain.detach().abs().median()), 0.01)

    def _values(self) -> list[Tensor]:
        log_alpha = self.moves.get("alpha", torch.zeros(()))
        formulas = {
            "alpha": lambda start, move: start * move.exp(),
            "weight": lambda start, move: start * (1 + move) * (-log_alpha).exp(),
            "bias": lambda start, move: start + move * self._bias_unit,
        }
        return [formulas[name](self.start[name], move) for name, move in self.moves.items()]

    def pull_gradients(self) -> None:
        for value, parameter in zip(self._values(), self.parameters.values(), strict=True):
            if parameter.grad is not None:
                value.backward(parameter.grad)
                parameter.grad = None

    @torch.no_grad()
    def push_values(self) -> None:
        for value, parameter in zip(self._values(), self.parameters.values(), strict=True):
            parameter.copy_(value)


def lookup_tables(model: nn.Module) -> set[Tensor]:
    """Embeddings and the vocabulary's head. A short run meets too few of their rows."""
    modules: list[nn.Embedding | nn.Linear] = [
        m for m in model.modules() if isinstance(m, nn.Embedding)
    ]
    if head := vocabulary_head(model):
        modules.append(head)
    return {module.weight for module in modules}


class Optimizer:
    def __init__(self, student: nn.Module, teacher: nn.Module) -> None:
        pairs = paired_layers(student, teacher).items()
        rows = offset_rows(student)
        self._layers: Sequence[_Coordinates | OffsetRow]
        self._layers = rows or [_Coordinates(layer, norm) for layer, norm in pairs]
        special = {p for layer in self._layers for p in layer.parameters.values()}
        special |= lookup_tables(student)
        self._plain = [p for p in student.parameters() if p.requires_grad and p not in special]
        moves = [move for layer in self._layers for move in layer.moves.values()]
        self._trained = [*self._plain, *moves]
        if not self._trained:
            raise ValueError("the student has nothing to train; call student.requires_grad_(True)")
        groups: list[dict[str, Any]] = [{"params": [p], "scale": _scale(p)} for p in self._plain]
        groups += [{"params": moves, "scale": 1.0}] if moves else []
        fused = self._trained[0].device.type in ("cpu", "cuda")
        self._adam = torch.optim.Adam(groups, betas=(0.9, 0.98), fused=fused)
        unlimited.add(self._adam)  # Its steps are shares of alpha already.

    def step(self, rate: float) -> bool:
        """Steps by the gradients at hand, and clears them. False if they are not finite."""
        for layer in self._layers:
            layer.pull_gradients()
        finite = bool(nn.utils.clip_grad_norm_(self._trained, 1.0, foreach=True).isfinite())
        if finite:
            for group in self._adam.param_groups:
                group["lr"] = rate * group["scale"]
            self._adam.step()
            for layer in self._layers:
                layer.push_values()
        self._adam.zero_grad()
        return finite

    def state(self) -> dict[str, Tensor]:
        """All that has changed since the start, as flat names and tensors."""
        state = {}
        for i, tensor in enumerate(self._trained):
            state[f"{i}.value"] = tensor.detach()
            state.update({f"{i}.{key}": value for key, value in self._adam.state[tensor].items()})
        return state

    @torch.no_grad()
    def load(self, state: dict[str, Tensor]) -> None:
        for name, value in state.items():
            index, _, key = name.partition(".")
            tensor = self._trained[int(index)]
            if key == "value":
                tensor.copy_(value)
            else:
                self._adam.state[tensor][key] = value.to(tensor.device, copy=True)
        for layer in self._layers:
            layer.push_values()


def _scale(parameter: Tensor) -> float:
    rms = float(parameter.detach().square().mean().sqrt())
    return rms if parameter.dim() > 1 else max(rms, _MIN_VECTOR_SCALE)


class OffsetRow:
    """What is trained in a model with a carried scale: a writer's share of the offset.

    Its weight moves along the offset's direction alone, in units of what it has there. Any other
    step would let the offset, which is many times the signal, leak into it.
    """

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
