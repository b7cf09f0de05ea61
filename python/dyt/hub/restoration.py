"""Repeats a recorded conversion on a newly built model, before its weights are loaded."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from dyt.common.torch_internals import has_state_dict_hook
from dyt.edits import carried, carrier_guard, embedding_scale, evened
from dyt.edits.added_bias import add_bias
from dyt.edits.called_norms import has_called_norms, lift_calls, put_back_calls
from dyt.edits.fold_guards import mark_folded
from dyt.edits.replacement import copy_dtype_and_format, swap
from dyt.edits.scaled_parameters import Place, add_parameter_scale
from dyt.edits.scaled_tables import add_scales
from dyt.hub.checkpoint import Checkpoint, Stored
from dyt.hub.description import KEY, VERSION, Record, describe, names_in, renamed
from dyt.layer import DyT
from dyt.model.norms import nearest_parameter
from dyt.model.products import bias_name
from dyt.model.recognition import Recogniser
from dyt.ops.formula import SQUASHES

ONLY_ITS_SIZES = (
    "this model's residual stream has a basis of its own, so it loads only with its own blocks "
    "and sizes. If it has a carried scale, load it so, and call dyt.restore_norms to change it"
)


def located(
    record: Record, model: nn.Module, locate: Callable[[str], str], *, is_whole: bool
) -> Record:
    """The record by the module paths of `model`. Unless `is_whole`, it may lack some of them."""
    if has_called_norms(names_in(record)):
        lift_calls(model)  # `Restoration` puts back the calls that get no DyT.
    modules = dict(model.named_modules(remove_duplicate=False))
    paths = {}
    for name in names_in(record):
        # Versions 1 and 2 have the module paths of the library that saved them.
        guesses = (name, locate(name)) if record["version"] < 3 else (locate(name), name)
        paths[name] = next((guess for guess in guesses if guess in modules), None)
        if paths[name] is None and is_whole:
            raise ValueError(
                f"the DyT record names {name}, which {type(model).__name__} does not have; "
                "config.json and the weights must come from the same call of save_pretrained"
            )

    def has_stream(names: Iterable[str]) -> bool:
        """A stream is loaded whole, or not at all, as when a model's encoder is loaded alone."""
        absent = {name: paths[name] is None for name in names}
        if any(absent.values()) and not all(absent.values()):
            first = max(absent, key=absent.__getitem__)
            raise ValueError(f"{type(model).__name__} has no {first}: {ONLY_ITS_SIZES}")
        return not any(absent.values())

    streams = {
        "carried": [e for e in record.get("carried", []) if has_stream(e["modules"].values())],
        "evened": [entry for entry in record.get("evened", []) if has_stream(entry["norms"])],
    }
    return renamed(record | streams, paths.get)


def infer(model: nn.Module, shapes: Mapping[str, tuple[int, ...]], squash: str) -> Record:
    """A record from the weights alone: a DyT for each norm of `model` that is given an alpha."""
    recognise = Recogniser()
    layers: dict[nn.Module, Record] = {}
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
    return {"version": VERSION, "layers": list(layers.values()), "embedding_scales": scales}


def infer_for(checkpoint: Checkpoint, model: nn.Module, stored: Mapping[str, Stored]) -> Record:
    shapes = {key: tensor.shape for key, tensor in stored.items()}
    record = infer(model, shapes, checkpoint.squash or "")
    if not record["layers"]:
        raise checkpoint.not_converted()
    if checkpoint.squash is None:
        raise ValueError(
            f"{checkpoint.path} has DyT weights but no record, and weights do not name their "
            f"squash. Pass squash= to dyt.from_pretrained, as one of {', '.join(SQUASHES)}; then "
            "save the model, which writes the record"
        )
    return record


class Restoration:
    """Gives a model the layers of a record that has its module paths, with starting values."""

    def __init__(self, model: nn.Module, record: Record) -> None:
        self.model = model
        self.layouts: dict[nn.Module, carried.Layout] = {}
        norms = dict(model.named_modules(remove_duplicate=False))
        layers: dict[str, nn.Module] = {}
        for entry in record["layers"]:
            first = entry["names"][0]
            layer = _build(entry, norms[first], nearest_parameter(model, first))
            layers.update(dict.fromkeys(entry["names"], layer))
        swap(model, layers)
        starts = {name: start or None for name, start in record["embedding_scales"].items()}
        self.scales = add_scales(model, starts)
        put_back_calls(model)
        for entry in record.get("parameter_scales", []):
            place, tokens = Place(entry["reader"], entry["parameter"]), next(iter(starts))
            start, table = entry["start"] or None, model.get_submodule(tokens)
            self.scales.append(add_parameter_scale(model, place, start, table))
        self.added = [*dict.fromkeys(layers.values()), *self.scales]
        for name in record.get("added_biases", []):
            if not bias_name(linear := model.get_submodule(name)):
                raise ValueError(
                    f"the DyT record adds a bias to {name}, but that is a {type(linear).__name__}"
                )
            add_bias(linear)
        for name in record.get("folded", []):
            mark_folded(model.get_submodule(name))
        for entry in record.get("carried", []):
            self._attach(entry, norms)
        for entry in record.get("evened", []):
            evened.attach(model, entry["norms"], entry["entrance"])

    def _attach(self, entry: dict[str, Any], norms: dict[str, nn.Module]) -> None:
        paths: dict[str, str] = {"": entry["part"] or "", **entry["modules"]}

        def current(text: str) -> str:
            owner, _, parameter = text.rpartition(".")
            return paths.get(text, f"{paths.get(owner)}.{parameter}".removeprefix("."))

        streams = [carried.renamed_stream(each, current) for each in entry["layout"]["streams"]]
        originals = {name: _original(norms[name], s) for s in streams for name in s["norms"]}
        for stream in streams:
            carried.resize_blocks(self.model, stream, 1)
        layout = entry["layout"] | {"streams": streams}
        self.layouts |= carried.attach(self.model, layout, originals, paths[""])

    def keys_of_added_tensors(self) -> dict[torch.Tensor, list[str]]:
        """Each tensor of the new layers, under all its keys. No library can start one."""
        keys: dict[torch.Tensor, list[str]] = {}
        for name, module in self.model.named_modules(remove_duplicate=False):
            if module in self.added:
                for key, tensor in module.state_dict(prefix=f"{name}.", keep_vars=True).items():
                    keys.setdefault(tensor, []).append(key)
        return keys

    def finish(self) -> None:
        """To be called when the weights are in."""
        for scale in self.scales:
            if scale.is_pending:
                scale.settle()
        for part, layout in self.layouts.items():
            carrier_guard.guard(part, layout)
        add_record_hook(self.model)


def add_record_hook(model: nn.Module) -> None:
    if not has_state_dict_hook(model, _note_record):
        model.register_state_dict_post_hook(_note_record)


def _note_record(model: nn.Module, state: Any, prefix: str, metadata: dict[str, Any]) -> None:
    """The weights alone do not say which layers read and write a carried scale."""
    if carried.layouts_in(model):
        metadata[KEY] = describe(model)


def _original(replaced: nn.Module, stream: carried.StreamLayout) -> nn.Module:
    """The norm for `dyt.restore_norms`. A model that `dyt.convert` changed has lost its own."""
    if not isinstance(replaced, DyT):
        return replaced
    kind = nn.LayerNorm if stream["centred"] else nn.RMSNorm
    return kind(list(replaced.normalized_shape), eps=stream["eps"], device="meta")


def _build(entry: dict[str, Any], norm: nn.Module, like: torch.Tensor) -> DyT:
    layer = DyT(
        tuple(entry["shape"]),
        elementwise_affine=entry["weight"],
        bias=entry["bias"],
        channels_first=entry["channels_first"],
        squash=entry["squash"],
        init_shift=entry.get("init_shift"),
        per_channel=bool(entry.get("per_channel")),
        device=like.device,
        dtype=like.dtype,
    )
    layer.start_at(entry["init_alpha"], entry["init_weight"])
    layer.alpha_step = entry.get("alpha_step")
    copy_dtype_and_format(norm, layer)
    return layer.train(norm.training)


def require_all_weights(path: str, missing: Any, unexpected: Any = ()) -> None:
    for keys, fault in (
        (missing, "the weights lack, or have another shape for,"),
        (unexpected, "the model and its DyT record have no place for"),
    ):
        if keys:
            raise ValueError(
                f"{path} is inconsistent: {fault} {min(keys)} ({len(keys)} in all). config.json "
                "and the weights must come from the same call of save_pretrained; for a head of "
                "another size, pass ignore_mismatched_sizes=True"
            )
