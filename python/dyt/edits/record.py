"""The record: a model's list of edits. docs/reference/stored-formats.md has its format."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from dyt.edits import embedding_scale
from dyt.edits.added_bias import AddedBiases
from dyt.edits.carried_streams import CarriedStreams
from dyt.edits.edit import Edit, Rename
from dyt.edits.evened import EvenStreams
from dyt.edits.fold_guards import FoldedLayers
from dyt.edits.replacement import ReplacedNorms
from dyt.edits.scaled_parameters import ParameterScales
from dyt.edits.scaled_tables import TableScales, mend_scales
from dyt.model.recognition import Recogniser

VERSION = 4
# In the order in which they are applied.
_KINDS: tuple[type[Edit], ...] = (
    *(ReplacedNorms, TableScales, ParameterScales),
    *(AddedBiases, FoldedLayers, CarriedStreams, EvenStreams),
)
# Wrappers that a module's path has, and its keys in a checkpoint have not.
_WRAPPERS = re.compile(r"\b(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod)(\.|$)")


class Record:
    def __init__(self, values: Mapping[str, Any]) -> None:
        """Takes its JSON, in which a kind of edit that the model lacks may be left out."""
        self.version: int = values.get("version", VERSION)
        self.edits = {kind: kind(values.get(kind.FIELD, type(kind.FORM)())) for kind in _KINDS}

    def __getitem__(self, kind: type[Edit]) -> Any:
        return self.edits[kind].value

    def as_json(self) -> dict[str, Any]:
        return {"version": self.version} | {kind.FIELD: self[kind] for kind in _KINDS}

    def renamed(self, rename: Rename) -> Record:
        values = {edit.FIELD: edit.renamed(rename) for edit in self.edits.values()}
        return Record(values | {"version": self.version})

    @property
    def names(self) -> list[str]:
        """Of all the modules that it mentions."""
        names: dict[str, None] = {}
        self.renamed(names.setdefault)
        return list(names)


def describe(model: nn.Module) -> Record | None:
    """The record of `model` as it is now, by module paths. None if dyt has changed nothing."""
    mend_scales(model)
    modules = [
        (_WRAPPERS.sub("", path).removesuffix("."), module)
        for path, module in model.named_modules(remove_duplicate=False)
    ]
    record = Record({kind.FIELD: kind.describe(modules) for kind in _KINDS})
    return record if record[ReplacedNorms] or record[TableScales] or record[AddedBiases] else None


def parse_record(values: Any, source: str) -> Record:
    """Checks a stored record of any version."""
    damaged = f"the DyT record in {source} is damaged"
    if not isinstance(values, dict):
        raise ValueError(f"{damaged}: expected an object, got {values!r}")
    if type(version := values.get("version")) is not int or version < 1:
        raise ValueError(f"{damaged}: its version is {version!r}")
    if version > VERSION:
        raise ValueError(
            f"{source} has a DyT record of version {version}, newer than the version {VERSION} "
            "that this release reads; upgrade dyt"
        )
    for kind in _KINDS:
        is_expected = kind.FIELD in values or version >= kind.REQUIRED_SINCE
        if is_expected and (fault := kind(values.get(kind.FIELD)).fault()):
            raise ValueError(f"{damaged}: {fault}")
    # Up to version 2, only a fold added a bias.
    return Record({FoldedLayers.FIELD: values.get(AddedBiases.FIELD, [])} | values)


def infer_record(model: nn.Module, shapes: Mapping[str, tuple[int, ...]], squash: str) -> Record:
    """A record from the weights alone: a DyT for each norm of `model` that is given an alpha."""
    recognise = Recogniser()
    layers: dict[nn.Module, dict[str, Any]] = {}
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, module in modules.items():
        if (alpha := shapes.get(f"{name}.alpha")) is None or hasattr(module, "alpha"):
            continue
        if (norm := recognise(module)) is None or alpha not in ((), (1,), norm.shape):
            continue
        has = {part for part in ("weight", "bias", "shift", "gain") if f"{name}.{part}" in shapes}
        entry = {
            "names": [],
            "shape": shapes.get(f"{name}.weight", norm.shape),
            "squash": squash,
            "weight": "weight" in has,
            "bias": "bias" in has,
            "channels_first": norm.channels_first,
            "init_alpha": 0.5,
            "init_weight": 2.0 if "gain" in has else 1.0,  # Any but 1 makes room for a gain.
            "init_shift": 0.0 if "shift" in has else None,
            "per_channel": alpha not in ((), (1,)),
        }
        layers.setdefault(module, entry)["names"].append(name)
    scales = {name: 1.0 for name in modules if f"{name}.{embedding_scale.KEY}" in shapes}
    return Record({ReplacedNorms.FIELD: list(layers.values()), TableScales.FIELD: scales})
