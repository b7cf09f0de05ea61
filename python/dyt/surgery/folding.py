"""Moves a DyT's weight and bias into the linear layers that read it.

W (weight * t + bias) + b = (W * weight) t + (W bias + b), where t is the squashed input.
"""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from dyt.layer import DyT
from dyt.surgery.added_bias import add_bias, remove_bias
from dyt.surgery.conversion import Model
from dyt.surgery.findings import Product
from dyt.surgery.fold_planning import NOTHING_TO_MOVE, check_foldable, decide, owner
from dyt.surgery.record import update_records
from dyt.surgery.regions import Region
from dyt.surgery.witnesses import Witness, observe

_log = logging.getLogger("dyt")
_UNCHANGED = "so the model was left as it was"


def fold(model: Model, example_inputs: Mapping[str, Any] | None = None) -> Model:
    """Moves each DyT's weight and bias into the linear layers after it, in place, for inference.

    A DyT is folded only if linear layers are the sole readers of its output, and their weights
    serve nothing else. It keeps its alpha, and a linear layer gains a bias if it needs one. The
    output in eval mode is unchanged but for rounding, which is checked on the example. After an
    error the model is as it was, and a second call changes nothing. `dyt.plan_fold` shows
    beforehand what will be folded and why the rest will not; the same table is logged, at level
    INFO, to the logger "dyt".

    Args:
        example_inputs: Keyword arguments for one forward pass, which must take the branches that
            the model will take later. Most models of transformers and timm, and torch.nn's
            transformers, need none.

    Returns:
        The model.

    Raises:
        ValueError: The model has no DyT, is distributed or has no values, `example_inputs` is
            needed, or the fold would overflow a weight or change the output.
    """
    check_foldable(model, example_inputs)
    findings, witnesses = observe(model, example_inputs)
    planned = decide(model, findings)
    layers = [cast(DyT, model.get_submodule(row.name)) for row in planned if row.reason is None]
    if layers:
        with contextlib.ExitStack() as undo, torch.inference_mode(False), torch.no_grad():
            edit = _Edit(model, undo)
            for layer in layers:
                edit.fold(layer, findings.products[layer])
            _verify(witnesses, findings.tolerance)
            update_records(model)
            undo.pop_all()
    elif all(row.reason != NOTHING_TO_MOVE for row in planned):
        first = planned.rows[0]
        warnings.warn(
            f"no DyT could be folded ({first.name or 'the model'}: {first.reason}). "
            "dyt.plan_fold lists them all",
            stacklevel=2,
        )
    _log.info("%s", planned)
    return model


class _Edit:
    """Writes into new parameters alone, so the old ones can be put back, or go on being shared."""

    def __init__(self, model: nn.Module, undo: contextlib.ExitStack) -> None:
        self._model, self._undo = model, undo
        self._copied: set[str] = set()

    def fold(self, layer: DyT, products: Iterable[Product]) -> None:
        for product in products:
            self._absorb(layer, product)
        bare = {"weight": None, "bias": None, "gain": None}
        for name, value in (bare | {"elementwise_affine": False, "init_weight": 1.0}).items():
            self._set(layer, name, value)

    def _absorb(self, layer: DyT, product: Product) -> None:
        region = product.weights[0]
        weight = region.of(self._model.get_parameter(region.name))
        wide = torch.float32 if weight.is_mps else torch.float64
        matrix = weight.to(wide)

        def per_input(values: Tensor) -> Tensor:
            return values.to(matrix).reshape(-1, *[1] * (matrix.dim() - 2))

        if layer.bias is not None:
            bias = product.biases[0] if product.biases else self._new_bias(region)
            before = bias.of(self._model.get_parameter(bias.name)).to(wide)
            self._write(bias, before + (matrix * per_input(layer.bias)).flatten(1).sum(dim=1))
        if (scale := layer.gain if layer.weight is None else layer.weight) is not None:
            self._write(region, matrix * per_input(scale))

    def _new_bias(self, weight: Region) -> Region:
        linear = owner(self._model, weight.name)
        add_bias(linear)
        self._undo.callback(remove_bias, linear)
        return Region(weight.name.removesuffix("weight") + "bias", 0, weight.shape[:1], (1,))

    def _write(self, region: Region, values: Tensor) -> None:
        name = region.name
        if name not in self._copied:
            self._copied.add(name)
            old = self._model.get_parameter(name)
            new = nn.Parameter(old.detach().clone(), old.requires_grad)
            self._set(owner(self._model, name), name.rpartition(".")[2], new)
        rounded = region.of(self._model.get_parameter(name)).copy_(values)
        if (rounded.isinf() & values.isfinite()).any():
            raise ValueError(
                f"folding overflows {name} in {rounded.dtype}, {_UNCHANGED}; use a wider dtype"
            )

    def _set(self, module: nn.Module, name: str, value: object) -> None:
        self._undo.callback(setattr, module, name, getattr(module, name))
        setattr(module, name, value)


def _verify(witnesses: list[Witness], tolerance: float) -> None:
    try:
        change = max(witness.change() for witness in witnesses)
    except Exception as error:
        raise ValueError(
            f"the folded model failed on the example, {_UNCHANGED}: {type(error).__name__}: {error}"
        ) from error
    if change > tolerance:
        raise ValueError(
            f"folding changed the output on the example by {change:.2g} of its size, where "
            f"rounding explains {tolerance:.2g}, {_UNCHANGED}. Either code outside PyTorch reads a "
            "DyT's output, the model differs from call to call, or its dtype is too narrow"
        )
