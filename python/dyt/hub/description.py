"""The record that describes a converted model. docs/reference/stored-formats.md has its format."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from dyt.common.torch_internals import children_of
from dyt.edits.added_bias import has_added_bias
from dyt.edits.carried import Layout, layouts_in, paths_in
from dyt.edits.embedding_scale import ATTRIBUTE
from dyt.edits.evened import even_streams_in
from dyt.edits.fold_guards import is_folded
from dyt.edits.scaled_parameters import shadows_of
from dyt.edits.scaled_tables import mend_scales
from dyt.layer import DyT

KEY = "dyt"
VERSION = 4
# Each release's notice has these words.
LOAD_IT = "so load it with dyt.from_pretrained"
ADVICE = f"dyt has changed this model's layers, {LOAD_IT}"
NOTICE_KEY = "dyt_notice"
# diffusers stops at a method of quantisation that it does not know, and prints it.
DIFFUSERS_GUARD = "quantization_config"
_DISPLACED_KEY = "dyt_own_value"  # what the model's own config had under KEY

Record = dict[str, Any]

# Wrappers that a module's path has, and its keys in a checkpoint have not.
_WRAPPERS = re.compile(r"\b(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod)(\.|$)")
_LAYER_FIELDS: dict[str, type | tuple[type, ...]] = {
    "names": list,
    "shape": list,
    "squash": str,
    "weight": bool,
    "bias": bool,
    "channels_first": bool,
    "init_alpha": (int, float),
    "init_weight": (int, float),
    "init_shift": (int, float, type(None)),
    "alpha_step": (int, float, type(None)),
    "per_channel": (bool, type(None)),
}


def holds_record(settings: Mapping[str, Any]) -> bool:
    """Whether a config has a record, even a damaged one. Other code uses the key `dyt` too."""
    guard = settings.get(DIFFUSERS_GUARD)
    is_guarded = has_notice(settings) or (
        isinstance(guard, dict) and LOAD_IT in str(guard.get("quant_method"))
    )
    return KEY in settings and (is_guarded or _is_record(settings[KEY]))


def has_notice(settings: Mapping[str, Any]) -> bool:
    return LOAD_IT in str(settings.get(NOTICE_KEY))


def _is_record(value: object) -> bool:
    return isinstance(value, dict) and value.keys() >= {"version", "layers", "embedding_scales"}


def put_record(settings: dict[str, Any], record: Record) -> None:
    take_record(settings)
    if KEY in settings:
        settings[_DISPLACED_KEY] = settings[KEY]
    settings[KEY] = record


def take_record(settings: dict[str, Any]) -> Record | None:
    """Removes the record from a config, and puts back any value that it displaced."""
    if not _is_record(settings.get(KEY)):
        return None
    record: Record = settings.pop(KEY)
    if _DISPLACED_KEY in settings:
        settings[KEY] = settings.pop(_DISPLACED_KEY)
    return record


def describe(model: nn.Module) -> Record | None:
    """The record of `model` as it is now, by module paths. None if dyt has changed nothing."""
    mend_scales(model)
    layers: dict[nn.Module, dict[str, Any]] = {}
    scales, biases, folded, carried = {}, [], [], []
    positions: list[dict[str, Any]] = []
    layouts = layouts_in(model)
    named: dict[nn.Module | None, str] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        name = _WRAPPERS.sub("", path).removesuffix(".")
        named.setdefault(module, name)
        if isinstance(module, DyT):
            layers.setdefault(module, _describe_layer(module))["names"].append(name)
        if ATTRIBUTE in children_of(module):
            scales[name] = getattr(module, ATTRIBUTE).init_scale or 0.0
        for shadow in shadows_of(module):
            start = children_of(module)[shadow.scale_name].init_scale or 0.0
            positions.append({"reader": name, "parameter": shadow.parameter, "start": start})
        if has_added_bias(module):
            biases.append(name)
        if is_folded(module):
            folded.append(name)
        if module in layouts:
            names = _modules_named_in(layouts[module], module, name)
            carried.append({"part": name, "layout": layouts[module], "modules": names})
    if not (layers or scales or biases):
        return None
    return {
        "version": VERSION,
        "layers": list(layers.values()),
        "embedding_scales": scales,
        "parameter_scales": positions,
        "added_biases": biases,
        "folded": folded,
        "carried": carried,
        "evened": [
            {"norms": list(map(named.get, each.layers)), "entrance": named.get(each.entrance)}
            for each in even_streams_in(model)
        ],
    }


def _describe_layer(layer: DyT) -> dict[str, Any]:
    return {
        "names": [],
        "shape": list(layer.normalized_shape),
        "squash": layer.squash,
        "weight": layer.weight is not None,
        "bias": layer.bias is not None,
        "channels_first": layer.channels_first,
        "init_alpha": layer.init_alpha,
        "init_weight": layer.init_weight,
        "init_shift": layer.init_shift,
        "alpha_step": layer.alpha_step,
        "per_channel": layer.per_channel,
    }


def _modules_named_in(layout: Layout, part: nn.Module, prefix: str) -> dict[str, str]:
    """Each module that a layout names, or names a parameter of, with its path in the model."""
    modules = dict(part.named_modules(remove_duplicate=False))
    paths = (path for stream in layout["streams"] for path in paths_in(stream))
    names = (path if path in modules else path.rpartition(".")[0] for path in paths)
    return {name: f"{prefix}.{name}".removeprefix(".") for name in names if name}


def renamed(record: Record, rename: Callable[[str], str | None]) -> Record:
    """A copy with other names for the modules. One that is renamed to None is left out."""

    def each(names: list[str]) -> list[str]:
        return [new for new in map(rename, names) if new is not None]

    layers = [layer | {"names": each(layer["names"])} for layer in record["layers"]]
    scales = record["embedding_scales"].items()
    biases: list[str] = record.get("added_biases", [])
    return {
        "version": record["version"],
        "layers": [layer for layer in layers if layer["names"]],
        "embedding_scales": {new: start for name, start in scales for new in each([name])},
        "parameter_scales": [
            entry | {"reader": reader}
            for entry in record.get("parameter_scales", [])
            for reader in (each([entry["reader"]]) if entry["reader"] else [""])
        ],
        "added_biases": each(biases),
        "folded": each(record.get("folded", biases)),
        "carried": [
            stream
            | {"part": stream["part"] and rename(stream["part"])}
            | {"modules": {own: rename(name) for own, name in stream["modules"].items()}}
            for stream in record.get("carried", [])
        ],
        "evened": [
            {"norms": list(map(rename, stream["norms"])), "entrance": entrance and rename(entrance)}
            for stream in record.get("evened", [])
            for entrance in [stream["entrance"]]
        ],
    }


def names_in(record: Record) -> list[str]:
    names: dict[str, None] = {}
    renamed(record, names.setdefault)
    return list(names)


def validate(record: Any, source: str) -> None:
    def require(holds: bool, what: str) -> None:
        if not holds:
            raise ValueError(f"the DyT record in {source} is damaged: {what}")

    def are_names(names: Any) -> bool:
        return isinstance(names, list) and all(isinstance(name, str) for name in names)

    require(isinstance(record, dict), f"expected an object, got {record!r}")
    version = record.get("version")
    require(type(version) is int and version >= 1, f"its version is {version!r}")
    if version > VERSION:
        raise ValueError(
            f"{source} has a DyT record of version {version}, newer than the version {VERSION} "
            "that this release reads; upgrade dyt"
        )
    for name, expected in (("layers", list), ("embedding_scales", dict)):
        require(isinstance(record.get(name), expected), f"{name} is {record.get(name)!r}")
    for layer in record["layers"]:
        require(isinstance(layer, dict), f"a layer is {layer!r}")
        for name, types in _LAYER_FIELDS.items():
            require(isinstance(layer.get(name), types), f"a layer's {name} is {layer.get(name)!r}")
        names, shape = layer["names"], layer["shape"]
        require(bool(names) and are_names(names), f"a layer is named {names}")
        require(all(type(size) is int and size > 0 for size in shape), f"a shape is {shape}")
    for name, scale in record["embedding_scales"].items():
        is_number = isinstance(scale, (int, float)) and math.isfinite(scale)
        require(is_number, f"the scale of {name} is {scale!r}")
    for field, since in (("added_biases", 2), ("folded", 3)):
        names = record.get(field, [] if version < since else None)
        require(are_names(names), f"{field} is {names!r}")
    positions = record.get("parameter_scales", [])
    require(isinstance(positions, list), f"parameter_scales is {positions!r}")
    for entry in positions:
        kinds = {"reader": str, "parameter": str, "start": float}.items()
        is_whole = isinstance(entry, dict) and all(isinstance(entry.get(k), t) for k, t in kinds)
        require(is_whole, f"parameter_scales has {entry!r}")
    evened = record.get("evened", [])
    require(isinstance(evened, list), f"evened is {evened!r}")
    for entry in evened:
        is_whole = (
            isinstance(entry, dict) and bool(entry.get("norms")) and are_names(entry["norms"])
        )
        require(
            is_whole and isinstance(entry.get("entrance", 0), str | None), f"evened has {entry!r}"
        )
    carried = record.get("carried", [] if version < 3 else None)
    require(isinstance(carried, list), f"carried is {carried!r}")
    for entry in carried:
        fields = {"part": str, "layout": dict, "modules": dict}.items()
        is_whole = isinstance(entry, dict) and all(isinstance(entry.get(k), t) for k, t in fields)
        require(is_whole and are_names([*entry["modules"].values()]), f"carried has {entry!r}")
