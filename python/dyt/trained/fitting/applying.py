"""Puts the converter's results into the model. No tensor that the model had is written to."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dyt._core import converter as core
from dyt._core.graph import Linear
from dyt.edits import carried, evened
from dyt.edits.added_bias import add_bias
from dyt.edits.carrier_guard import guard
from dyt.edits.entrance import BASIS, CHECKED, TABLE
from dyt.edits.replacement import make_dyt
from dyt.hub.updating import replace_norms, update_records
from dyt.layer import DyT
from dyt.model.norms import Norm
from dyt.model.operators import bias_name
from dyt.model.recorder import Recording, Slot


@torch.no_grad()
def new_layer(norm: Norm, values: core.Dyt, squash: str) -> DyT:
    """It has a weight and a bias, also where the norm had none."""
    layer = make_dyt(norm, alpha=values.alpha, squash=squash, bias=True)
    if values.shift:
        layer.init_shift = values.shift
        shift = torch.full_like(layer.alpha, values.shift)
        layer.shift = nn.Parameter(shift, layer.alpha.requires_grad)
    for name in ("weight", "bias"):
        parameter = layer.get_parameter(name)
        parameter.copy_(torch.tensor(getattr(values, name)).view_as(parameter))
    if not all(parameter.isfinite().all() for parameter in layer.parameters()):
        raise ValueError(f"the fit of {norm.name} overflows {norm.dtype}; calibrate in float32")
    return layer


def bias_of(recording: Recording, linear: Linear) -> Slot:
    """Where its bias is, or will be."""
    if linear.bias is not None:
        return recording.parameters[linear.bias]
    module = recording.parameters[linear.weight].module
    return Slot(module, str(bias_name(module)))


def install(
    recording: Recording,
    norms: Mapping[nn.Module, Norm],
    layers: Mapping[nn.Module, DyT],
    written: Mapping[Slot, Tensor],
    result: core.Conversion,
) -> None:
    model = recording.modules[0]
    paths = {module: path for path, module in model.named_modules()}
    for slot, values in written.items():
        if not values.isfinite().all():
            raise ValueError(
                f"the fit of {paths[slot.module]} overflows {values.dtype}; calibrate in float32"
            )
        if getattr(slot.module, slot.name) is None:
            add_bias(slot.module)
        carried.set_parameter(slot.module, slot.name, values)
    replace_norms(model, {norms[m].name: layer.train(m.training) for m, layer in layers.items()})
    for even in result.evened:
        _install_even(recording, paths, even)
    if not (streams := result.carried):
        return

    layouts = [_layout(recording, paths, each) for each in streams]
    originals = {paths[module]: module for module in layers}
    owned = carried.attach(model, {"dtype": "bfloat16", "streams": layouts}, originals)
    for each, layout in zip(streams, layouts, strict=True):
        _fill(recording, norms, each, layout)
    for owner, layout_of_owner in owned.items():
        guard(owner, layout_of_owner)
    update_records(model.eval())


def _install_even(
    recording: Recording, paths: Mapping[nn.Module, str], result: core.EvenStream
) -> None:
    stream, modules, entrance = result.stream, recording.modules, None
    norms = [paths[modules[norm.module]] for stage in stream.stages for norm in stage.norms]
    if not stream.is_post_norm:
        entrance = norms[0] if stream.entrance is None else paths[modules[stream.entrance]]
    attached = evened.attach(modules[0], norms, entrance)
    if result.exit:
        attached.rotation.weight.copy_(result.encode)
        _fill_exit(attached.layers[-1], result.exit)


def _fill_exit(layer: nn.Module, values: core.Affine) -> None:
    layer.get_parameter(f"{carried.EXIT}.weight").copy_(values.weight)
    layer.get_parameter(f"{carried.EXIT}.bias").copy_(torch.tensor(values.bias))


def _layout(
    recording: Recording, paths: Mapping[nn.Module, str], result: core.CarriedStream
) -> carried.StreamLayout:
    stream, modules = result.stream, recording.modules

    def name(slot: Slot) -> str:
        return f"{paths[slot.module]}.{slot.name}".removeprefix(".")

    def named(linear: Linear) -> carried.Weights:
        weight = recording.parameters[linear.weight]
        bias = bias_of(recording, linear)
        return {"weight": name(weight), "transposed": linear.is_transposed, "bias": name(bias)}

    def added(linear: Linear) -> int:
        weight = recording.parameters[linear.weight].values
        return weight.shape[not linear.is_transposed] - linear.inputs

    on_stream = [norm for stage in stream.stages for norm in stage.norms]
    replaced = [norm for norm in on_stream if norm.module not in result.kept]
    writers = [writer for stage in stream.stages for writer in stage.writers]
    blocks = {w.linear: w.block for w in writers if w.block and added(w.linear)}
    tables = [recording.parameters[table.weight] for table in stream.tables]
    are_modules = all(isinstance(t.module, nn.Embedding) and t.name == "weight" for t in tables)
    return {
        "form": "post_norm" if stream.is_post_norm else "pre_norm",
        "norms": [paths[modules[norm.module]] for norm in replaced],
        "kept": [paths[modules[number]] for number in result.kept],
        "has_exit": result.exit is not None,
        "measuring": False,
        "centred": result.is_centred,
        "eps": result.eps,
        "readers": [named(reader.linear) for norm in replaced for reader in norm.readers],
        "writers": [named(writer.linear) for writer in writers],
        "counts": [
            [len(stage.writers) * (norm.module == stage.norms[0].module), len(norm.readers)]
            for stage in stream.stages
            for norm in stage.norms
            if norm.module not in result.kept
        ],
        "gates": {
            named(writer)["weight"]: [named(each) for each in (block.first, block.up) if each]
            for writer, block in blocks.items()
        },
        "added": {named(writer)["weight"]: added(writer) for writer in blocks},
        "entrance": None if stream.entrance is None else paths[modules[stream.entrance]],
        "tables": [paths[table.module] for table in tables] if are_modules else [],
    }


def _fill(
    recording: Recording,
    norms: Mapping[nn.Module, Norm],
    result: core.CarriedStream,
    layout: carried.StreamLayout,
) -> None:
    """Gives their values to the modules that `carried.attach` added."""
    model, stream = recording.modules[0], result.stream
    values: dict[str, Any] = {"encode": result.encode, "decode": result.decode}
    values["aim"] = aim = _as_tensor(result.entrance)
    for number, (table, squares) in enumerate(zip(stream.tables, result.squares, strict=True)):
        rows = table.factor * recording.parameters[table.weight].values[:, :CHECKED].cpu().float()
        scaled = torch.tensor(squares)[:, None] * (aim[0] * aim[1]) ** 2
        values[f"{TABLE}{number}"] = torch.cat([rows, scaled, torch.ones_like(scaled)], dim=1)
    if result.channel_scales is not None:
        originals = [norms[recording.modules[stage.norms[0].module]] for stage in stream.stages]
        weights, biases = zip(*(norm.weight_and_bias() for norm in originals), strict=True)
        values["scales"] = result.channel_scales
        values |= {"weights": torch.stack(weights), "biases": torch.stack(biases)}
    for name, buffer in model.get_submodule(f"{layout['norms'][0]}.{BASIS}").named_buffers():
        buffer.copy_(values.get(name, torch.ones(())))
    for number, slope in result.kept.items():
        recording.modules[number].get_buffer(carried.AIM).copy_(_as_tensor(slope))
    if result.exit:
        _fill_exit(model.get_submodule(layout["norms"][-1]), result.exit)


def _as_tensor(slope: core.Slope) -> Tensor:
    return torch.tensor([slope.alpha, slope.gain, slope.shift])
