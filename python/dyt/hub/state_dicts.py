"""Lets a model that `dyt.convert` changed load the state dict of one that was calibrated.

`dyt.calibrate` also takes query/key norms and stems, adds biases, and may carry a scale.
A stored model may also have an embedding scale where this one has none.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from dyt.common.torch_internals import has_state_dict_hook
from dyt.edits.added_bias import AddedBiases
from dyt.edits.carried import layouts_in
from dyt.edits.carried_streams import CarriedStreams
from dyt.edits.embedding_scale import ATTRIBUTE
from dyt.edits.entrance import BASIS
from dyt.edits.record import Record, infer_record, parse_record
from dyt.edits.replacement import ReplacedNorms
from dyt.edits.scaled_tables import TableScales
from dyt.hub.checkpoint import KEY
from dyt.hub.restoration import Restoration, add_record_hook
from dyt.layer import DyT
from dyt.model.operators import bias_name, lacks_bias

_PENDING = "_dyt_restoration"


def add_state_dict_hooks(model: nn.Module) -> None:
    """Pickled models name these hooks, so they must keep their names."""
    add_record_hook(model)
    if not has_state_dict_hook(model, _finish):
        model.register_load_state_dict_pre_hook(_add_stored_layers)
        model.register_load_state_dict_post_hook(_finish)


def _add_stored_layers(
    model: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    if layouts_in(model):
        return
    shapes = {
        key.removeprefix(prefix): tuple(value.shape)
        for key, value in state.items()
        if key.startswith(prefix) and isinstance(value, Tensor)
    }
    if any(f".{BASIS}." in key for key in shapes):
        vars(model)[_PENDING] = _with_carried_scale(model, metadata.get(KEY))
        return
    squashes = {module.squash for module in model.modules() if isinstance(module, DyT)}
    if len(squashes) != 1:
        return
    record = infer_record(model, shapes, *squashes)
    tables = {name: model.get_submodule(name) for name in record[TableScales]}
    scales = {name: 1.0 for name, table in tables.items() if not hasattr(table, ATTRIBUTE)}
    linears = ((name, module) for name, module in model.named_modules() if lacks_bias(module))
    biases = [name for name, module in linears if f"{name}.{bias_name(module)}" in shapes]
    if record[ReplacedNorms] or scales or biases:
        more = {TableScales.FIELD: scales, AddedBiases.FIELD: biases}
        Restoration(model, Record(record.as_json() | more))


def _with_carried_scale(model: nn.Module, stored: Any) -> Restoration:
    if stored is None:
        raise RuntimeError(
            "this state dict has a carried scale, but has lost the metadata that describes it, as "
            "happens in a safetensors file or a new dict. Save model.state_dict() with torch.save, "
            'or load this one after dyt.calibrate(model, batches, method="carrier")'
        )
    record = parse_record(stored, "the state dict")
    # Version 3 changed a table and the output layer that was tied to it in different ways.
    seen: set[Tensor] = set()
    streams = (stream for entry in record[CarriedStreams] for stream in entry["layout"]["streams"])
    for module in model.modules() if any("form" not in stream for stream in streams) else ():
        for name, values in list(module.named_parameters(recurse=False)):
            if values in seen:
                setattr(module, name, nn.Parameter(values.detach().clone(), values.requires_grad))
            seen.add(values)
    return Restoration(model, record)


def _finish(model: nn.Module, _: Any) -> None:
    if restoration := vars(model).pop(_PENDING, None):
        restoration.finish()
