"""dyt.restart: gives a recipe's starting values to the DyT layers that a model already has."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from dyt.common.tensors import Model
from dyt.edits.carried import layouts_in
from dyt.edits.replacement import refuse_if_distributed, swap
from dyt.hub.updating import update_records
from dyt.layer import DyT
from dyt.model.batches import Example, keyword_inputs
from dyt.model.snapshot import Snapshot, all_or_nothing
from dyt.scratch.conversion import require_stable_start
from dyt.scratch.installing import set_scales
from dyt.scratch.planning import plan_in_place


class _StandIn(nn.Module):
    """The norm in whose place a DyT stands: a LayerNorm if that has a bias, or else an RMSNorm."""

    def __init__(self, layer: DyT) -> None:
        super().__init__()
        self.normalized_shape, self.channels_first = layer.normalized_shape, layer.channels_first
        self.is_centred, self.eps = layer.bias is not None, 1e-6
        self.weight = None if layer.weight is None else nn.Parameter(torch.ones_like(layer.weight))

    def forward(self, x: Tensor) -> Tensor:
        normalise = nn.functional.layer_norm if self.is_centred else nn.functional.rms_norm
        rows = x.movedim(1, -1) if self.channels_first else x
        y = normalise(rows, self.normalized_shape, eps=self.eps)
        y = y if self.weight is None else y * self.weight.to(y.dtype)
        return y.movedim(-1, 1) if self.channels_first else y


def restart(model: Model, example_inputs: Example | None = None, recipe: str = "auto") -> Model:
    """Resets a model's DyT layers and embedding scales to a recipe's starting values.

    Call it on a model that was built with `dyt.DyT`, as by timm's `norm_layer=dyt.DyT`, or after
    your own initialisation has run on a converted model. The values are those that `dyt.convert`
    would give if each DyT were a norm. What the layers have learned is lost. Their parameters stay
    the same objects, but a language model may gain an embedding scale, so build the optimizer
    afterwards. After an error the model is as it was.

    Args:
        model: A model with DyT layers. It is changed in place.
        example_inputs: As for `dyt.convert`.
        recipe: As for `dyt.convert`.

    Returns:
        The model.

    Raises:
        ValueError: The model has no DyT, carries a scale, or is wrapped by DDP or FSDP;
            `example_inputs` is needed; or "auto" finds no well-conditioned start.
        TypeError: An argument has the wrong type.

    Examples:
        >>> import torch, dyt
        >>> block = torch.nn.TransformerEncoderLayer(64, 4, norm_first=True)
        >>> block.norm1, block.norm2 = dyt.DyT(64), dyt.DyT(64)
        >>> dyt.restart(block).norm1.init_weight
        8.0
    """
    inputs = keyword_inputs(model, example_inputs)
    refuse_if_distributed(model, "restart")
    layers = {name: m for name, m in model.named_modules() if name and isinstance(m, DyT)}
    if not layers or layouts_in(model):
        raise ValueError(
            "restart takes a model with DyT layers inside it and no carried scale; for one with "
            "norms, call dyt.convert"
        )
    with Snapshot(model):
        swap(model, {name: _StandIn(layer) for name, layer in layers.items()})
        planned = plan_in_place(
            model,
            inputs,
            recipe,
            include=lambda norm: norm.name in layers and norm.convertible,
            exclude=lambda norm: norm.name not in layers,
            leaves_calls=True,
        )
    require_stable_start(planned)
    with all_or_nothing(model):
        for row in planned.taken:
            layers[row.name].start_at(row.alpha or 0, row.weight or row.gain)
            layers[row.name].alpha_step = row.alpha_step
        set_scales(model, planned.embedding_scales, planned.parameter_scales)
    update_records(model)
    return model
