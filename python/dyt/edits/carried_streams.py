"""The edit that gives residual streams a carried scale: carried.py's modules, and their guard."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import nn

from dyt.edits import carried
from dyt.edits.carried import Layout, StreamLayout
from dyt.edits.carrier_guard import guard
from dyt.edits.edit import Edit, Named, Rename, has_stream
from dyt.layer import DyT


class CarriedStreams(Edit):
    """Each `part` that has a `layout`. `modules` has the path of each module that this names."""

    FIELD, REQUIRED_SINCE = "carried", 3
    FORM: ClassVar[Any] = [{"part": str, "layout": dict, "modules": {str: str}}]

    @staticmethod
    def describe(modules: Named) -> Any:
        layouts = carried.layouts_in(modules[0][1])
        return [
            {"part": name, "layout": layout, "modules": _modules_named_in(layout, module, name)}
            for name, module in modules
            if (layout := layouts.get(module))
        ]

    def renamed(self, rename: Rename) -> Any:
        return [
            entry | {"part": part, "modules": {k: rename(v) for k, v in entry["modules"].items()}}
            for entry in self.value
            for part in [entry["part"] and rename(entry["part"])]
            if has_stream(entry["modules"].values(), rename)
        ]

    def apply(self, model: nn.Module, originals: Mapping[str, nn.Module]) -> None:
        self._layouts: dict[nn.Module, Layout] = {}
        for entry in self.value:
            paths: dict[str, str] = {"": entry["part"] or "", **entry["modules"]}
            current = functools.partial(_current_path, paths)
            streams = [carried.renamed_stream(each, current) for each in entry["layout"]["streams"]]
            norms = {name: _original(originals[name], s) for s in streams for name in s["norms"]}
            for stream in streams:
                carried.resize_blocks(model, stream, 1)
            layout = entry["layout"] | {"streams": streams}
            self._layouts |= carried.attach(model, layout, norms, paths[""])

    def finish(self) -> None:
        for part, layout in self._layouts.items():
            guard(part, layout)


def _current_path(paths: Mapping[str, str], name: str) -> str:
    """Of a module or a parameter that a layout names."""
    owner, _, parameter = name.rpartition(".")
    return paths.get(name, f"{paths.get(owner)}.{parameter}".removeprefix("."))


def _modules_named_in(layout: Layout, part: nn.Module, prefix: str) -> dict[str, str]:
    """Each module that a layout names, or names a parameter of, with its path in the model."""
    modules = dict(part.named_modules(remove_duplicate=False))
    paths = (path for stream in layout["streams"] for path in carried.paths_in(stream))
    names = (path if path in modules else path.rpartition(".")[0] for path in paths)
    return {name: f"{prefix}.{name}".removeprefix(".") for name in names if name}


def _original(replaced: nn.Module, stream: StreamLayout) -> nn.Module:
    """The norm for `dyt.restore_norms`. A model that `dyt.convert` changed has lost its own."""
    if not isinstance(replaced, DyT):
        return replaced
    kind = nn.LayerNorm if stream["centred"] else nn.RMSNorm
    return kind(list(replaced.normalized_shape), eps=stream["eps"], device="meta")
