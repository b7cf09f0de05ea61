"""Reads a conversion's record, and repeats the conversion on a newly built model."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import nn

from dyt.analysis.norms import nearest_parameter
from dyt.hub.record import VERSION
from dyt.layer import DyT
from dyt.surgery.added_bias import add_bias, takes_bias
from dyt.surgery.fold_guards import mark_folded
from dyt.surgery.replacement import swap
from dyt.surgery.scaled_tables import add_scales

_RECORD_FIELDS = {"layers": list, "embedding_scales": dict, "parts": dict}
_LAYER_FIELDS: dict[str, type | tuple[type, ...]] = {
    "names": list,
    "shape": list,
    "squash": str,
    "weight": bool,
    "bias": bool,
    "channels_first": bool,
    "init_alpha": (int, float),
    "init_weight": (int, float),
}


def validate(record: Any, source: str) -> None:
    def require(holds: bool, what: str) -> None:
        if not holds:
            raise ValueError(f"the DyT record in {source} is damaged: {what}")

    require(isinstance(record, dict), f"expected an object, got {record!r}")
    version = record.get("version")
    require(type(version) is int and version >= 1, f"its version is {version!r}")
    if version > VERSION:
        raise ValueError(
            f"{source} has a DyT record of version {version}, newer than the version {VERSION} "
            "that this release reads; upgrade dyt"
        )
    for name, expected in _RECORD_FIELDS.items():
        require(isinstance(record.get(name), expected), f"{name} is {record.get(name)!r}")
    for layer in record["layers"]:
        require(isinstance(layer, dict), f"a layer is {layer!r}")
        for name, types in _LAYER_FIELDS.items():
            require(isinstance(layer.get(name), types), f"a layer's {name} is {layer.get(name)!r}")
        names, shape = layer["names"], layer["shape"]
        require(bool(names) and all(isinstance(n, str) for n in names), f"a layer is named {names}")
        require(all(type(size) is int and size > 0 for size in shape), f"a shape is {shape}")
    for name, scale in record["embedding_scales"].items():
        is_number = isinstance(scale, (int, float)) and math.isfinite(scale)
        require(is_number, f"the scale of {name} is {scale!r}")
    for field, since in (("added_biases", 2), ("folded", 3)):
        names = record.get(field, [] if version < since else None)
        are_names = isinstance(names, list) and all(isinstance(name, str) for name in names)
        require(are_names, f"{field} is {names!r}")


def restore(model: nn.Module, record: dict[str, Any]) -> list[nn.Module]:
    """Gives `model` the recorded layers, with starting values. Returns the new modules."""
    part, prefix = _common_part(model, record["parts"])

    def locate(name: str) -> str | None:
        if not name.startswith(prefix):
            return None  # in a head that this model does not have
        try:
            part.get_submodule(name.removeprefix(prefix))
        except AttributeError:
            if part is not model or prefix:
                return None  # such as a pooler, which one head builds and another does not
            raise ValueError(
                f"the DyT record names {name}, which {type(model).__name__} does not have; was it "
                "saved with another version of the model's library?"
            ) from None
        return name.removeprefix(prefix)

    layers: dict[str, nn.Module] = {}
    for entry in record["layers"]:
        if names := [name for name in map(locate, entry["names"]) if name]:
            layers.update(dict.fromkeys(names, _build(entry, nearest_parameter(part, names[0]))))
    swap(part, layers)
    added = list(dict.fromkeys(layers.values()))
    starts = record["embedding_scales"].items()
    added += add_scales(part, {name: start or None for at, start in starts if (name := locate(at))})
    for name in filter(None, map(locate, record.get("added_biases", []))):
        if not takes_bias(linear := part.get_submodule(name)):
            raise ValueError(
                f"the DyT record adds a bias to {name}, but that is a {type(linear).__name__}"
            )
        add_bias(linear)
    for name in filter(None, map(locate, record.get("folded", record.get("added_biases", [])))):
        mark_folded(part.get_submodule(name))
    return added


def _common_part(model: nn.Module, parts: dict[str, str]) -> tuple[nn.Module, str]:
    """The largest part of `model` that the converted model had too, and its prefix there."""
    for module in model.modules():
        for path, class_name in parts.items():
            if class_name == type(module).__name__:
                return module, f"{path}." if path else ""
    return model, ""


def _build(entry: dict[str, Any], like: torch.Tensor) -> DyT:
    layer = DyT(
        tuple(entry["shape"]),
        elementwise_affine=entry["weight"],
        bias=entry["bias"],
        channels_first=entry["channels_first"],
        squash=entry["squash"],
        init_shift=entry.get("init_shift"),
        device=like.device,
        dtype=like.dtype,
    )
    layer.start_at(entry["init_alpha"], entry["init_weight"])
    return layer
