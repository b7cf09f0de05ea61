"""Moves a DyT's weight and bias into the linear layers that read it.

W (weight * t + bias) + b = (W * weight) t + (W bias + b), where t is the squashed input.
"""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterable
from typing import cast

import torch
from torch import Tensor, nn

from dyt.common.modes import ignoring_default_device
from dyt.common.tensors import Model
from dyt.edits.added_bias import add_bias
from dyt.edits.fold_guards import mark_folded, retire
from dyt.hub.updating import update_records
from dyt.layer import DyT
from dyt.model.batches import Example, keyword_inputs
from dyt.model.checking import Trial, require
from dyt.model.regions import Region
from dyt.model.snapshot import all_or_nothing
from dyt.trained.folding.finding_readers import observe
from dyt.trained.folding.fold_plan import NOTHING_TO_MOVE, FoldRow, check_foldable, decide, owner
from dyt.trained.folding.scalars import fold_gain, fold_scale

_log = logging.getLogger("dyt")


@ignoring_default_device()
def fold(model: Model, example_inputs: Example | None = None) -> Model:
    """Moves each DyT's weight and bias into the linear layers after it, in place.

    A DyT is folded only if linear layers are the sole readers of its output, and their weights
    serve nothing else. It keeps its alpha and shift, and a linear layer gains a bias if it needs
    one. `dyt.plan_fold` shows what will be folded and why the rest will not; the same table is
    logged, at level INFO, to the logger "dyt". It warns if no DyT can be folded.

    An embedding scale moves into its table too, unless that is tied to an output layer. A `gain`
    moves with its DyT, or else becomes that layer's weight.

    It traces the example, and then the example with another batch size, other lengths, padding,
    each bool argument flipped, and in training mode. Code that runs on none of these cannot be
    seen: if an argument such as `mode="features"` selects it, put that in the example.

    Afterwards it runs those inputs again. An output may move by the square root of the dtype's
    epsilon: 0.035% of its rms in float32, 3% in float16 or on a GPU, 9% in bfloat16. After an
    error the model is as it was, so each changed weight is held twice until the call returns. A
    second call changes nothing. An optimizer from before the fold raises an error at its next step.

    Args:
        model: A model with DyT layers. Merge any adapter first: a folded layer refuses one.
        example_inputs: The arguments for one forward pass. Most models of transformers and
            timm, and torch.nn's transformers, need none.

    Returns:
        The model.

    Raises:
        ValueError: The model has no DyT, is distributed or has no values, `example_inputs` is
            needed, or the fold would change the output.

    Examples:
        >>> import torch, dyt
        >>> model = torch.nn.Sequential(dyt.DyT(4), torch.nn.Linear(4, 2))
        >>> list(dyt.fold(model, {"input": torch.randn(3, 4)}).state_dict())
        ['0.alpha', '1.weight', '1.bias']
    """
    inputs = keyword_inputs(model, example_inputs)
    check_foldable(model)
    findings, trials = observe(model, inputs)
    planned = decide(model, findings, trials)
    layers = [cast(DyT, model.get_submodule(row.name)) for row in planned if row.reason is None]
    scalars = [row for row in planned.scalars if row.reason is None]
    if layers or scalars:
        folding = _Folding(model)
        with all_or_nothing(model):
            with torch.inference_mode(False), torch.no_grad():
                for layer in layers:
                    folding.fold(layer, findings.regions(layer))
                for row in scalars:
                    folding.fold_scalar(row)
            require(trials, lambda trial: _fault(trial, findings.tolerance), "folding")
            update_records(model)
        for name, old in folding.replaced.items():
            retire(old, model.get_parameter(name))
    if not layers and all(row.reason != NOTHING_TO_MOVE for row in planned):
        first = planned.rows[0]
        warnings.warn(
            f"no DyT could be folded ({first.name or 'the model'}: {first.reason}). "
            "dyt.plan_fold lists them all",
            stacklevel=3,  # past the decorator
        )
    _log.info("%s", planned)
    return model


class _Folding:
    """Folds into new parameters, so that the old ones can be restored, or stay shared."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.replaced: dict[str, Tensor] = {}

    def fold(self, layer: DyT, products: Iterable[tuple[Region, Region | None]]) -> None:
        for weight, bias in products:
            self._absorb(layer, weight, bias)
        layer.weight = layer.bias = layer.gain = None
        layer.elementwise_affine, layer.init_weight = False, 1.0
        mark_folded(layer)

    def fold_scalar(self, row: FoldRow) -> None:
        module = owner(self._model, row.name)
        if isinstance(module, DyT):
            fold_gain(module)
        else:
            self.replaced.setdefault(row.into[0], module.get_parameter("weight"))
            fold_scale(self._model, module)

    def _absorb(self, layer: DyT, region: Region, bias: Region | None) -> None:
        weight = region.of(self._model.get_parameter(region.name))
        mark_folded(owner(self._model, region.name))
        wide = torch.float32 if weight.is_mps else torch.float64
        matrix = weight.to(wide)

        def per_input(values: Tensor) -> Tensor:
            return values.to(matrix).reshape(-1, *[1] * (matrix.dim() - 2))

        if layer.bias is not None:
            bias = bias or self._new_bias(region)
            before = bias.of(self._model.get_parameter(bias.name)).to(wide)
            self._write(bias, before + (matrix * per_input(layer.bias)).flatten(1).sum(dim=1))
        if (scale := layer.gain if layer.weight is None else layer.weight) is not None:
            self._write(region, matrix * per_input(scale))

    def _new_bias(self, weight: Region) -> Region:
        add_bias(owner(self._model, weight.name))
        return Region(weight.name.removesuffix("weight") + "bias", 0, weight.shape[:1], (1,))

    def _write(self, region: Region, values: Tensor) -> None:
        name = region.name
        if name not in self.replaced:
            old = self.replaced[name] = self._model.get_parameter(name)
            new = nn.Parameter(old.detach().clone(), old.requires_grad)
            setattr(owner(self._model, name), name.rpartition(".")[2], new)
        region.of(self._model.get_parameter(name)).copy_(values)


def _fault(trial: Trial, tolerance: float) -> str | None:
    if (change := trial.change()) <= tolerance:
        return None
    return (
        f"it changed the output by {change:.2g} of its size, where rounding explains "
        f"{tolerance:.2g}. Either code outside PyTorch reads a DyT's output, the model differs "
        "from call to call, or its dtype is too narrow"
    )
