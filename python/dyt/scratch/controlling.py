"""dyt.control: the model with norms that a converted model is fairly compared with."""

from __future__ import annotations

import math

import torch

from dyt.common.tensors import Model
from dyt.edits.called_norms import put_back_calls
from dyt.edits.embedding_scale import hook_of
from dyt.edits.replacement import refuse_if_distributed
from dyt.edits.scaled_tables import add_scales
from dyt.hub.updating import update_records
from dyt.model.batches import Example, keyword_inputs
from dyt.model.norms import Norm
from dyt.model.signs_of_training import sign_of_training
from dyt.model.snapshot import all_or_nothing
from dyt.scratch.installing import install_scales
from dyt.scratch.planning import plan_in_place
from dyt.scratch.plans import Row


def control(model: Model, example_inputs: Example | None = None, recipe: str = "auto") -> Model:
    """Keeps a new model's norms, and applies all else that `dyt.convert` would.

    `dyt.convert` also scales a language model's embeddings, and may start a layer with a larger or
    smaller output than a norm has. Either can change how fast a model learns, with or without DyT.
    Train this model beside the converted one to see what DyT itself does.

    The embeddings get the same learned scale. Each norm's weight starts at the rms that its DyT
    would hand on. A norm with no weight, or on the meta device, gets a learned scale on its output
    instead. Load a saved model that has such scales with `dyt.from_pretrained`. After an error
    the model is as it was, and a second call changes nothing.

    Args:
        model: Any module. It is changed in place.
        example_inputs: As for `dyt.convert`.
        recipe: As for `dyt.convert`.

    Returns:
        The model.

    Raises:
        ValueError: The model has no norm that `dyt.convert` would replace; it is trained, or
            wrapped by DDP or FSDP; or `example_inputs` is needed.
        TypeError: An argument has the wrong type.

    Examples:
        >>> import torch, dyt
        >>> block = dyt.control(torch.nn.TransformerEncoderLayer(64, 4, norm_first=True))
        >>> type(block.norm1).__name__, block.norm1.weight[0].item()
        ('LayerNorm', 4.0)
    """
    inputs = keyword_inputs(model, example_inputs)
    refuse_if_distributed(model, "call control")
    with all_or_nothing(model):
        planned = plan_in_place(model, inputs, recipe, None, _has_scale)
        if not any(row.reason is None or _has_scale(row.norm) for row in planned):
            raise ValueError(
                f"{type(model).__name__} has no norm that dyt.convert would replace. Call control "
                "on a copy of the model that has not been converted; dyt.plan lists its norms"
            )
        if sign := sign_of_training(model, [row.norm for row in planned.taken]):
            raise ValueError(f"the model looks trained ({sign}), and control would ruin it")
        install_scales(model, planned.embedding_scales, planned.parameter_scales)
        rows = [row for row in planned.taken if not math.isclose(row.output, 1)]
        add_scales(model, {row.name: row.output for row in rows if not _has_weight(row)})
        put_back_calls(model)
    _start_weights([row for row in rows if _has_weight(row)])
    update_records(model)
    return model


def _has_scale(norm: Norm) -> bool:
    return hook_of(norm.module) is not None


def _has_weight(row: Row) -> bool:
    return row.norm.weight is not None and not row.norm.weight.is_meta


@torch.no_grad()
def _start_weights(rows: list[Row]) -> None:
    """Each weight is 1, which a module may store as 0. Norms may share one."""
    outputs = {
        row.norm.module.get_parameter(row.norm.parameter_names["weight"]): row.output
        for row in rows
    }
    for weight, output in outputs.items():
        weight.add_(output - 1)
