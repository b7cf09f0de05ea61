"""Loads a transformers model with the library's own loader, converted before its weights arrive."""

from __future__ import annotations

import copy
import os
import re
from typing import Any

import torch
from torch import nn

from dyt.edits.carried_streams import CarriedStreams
from dyt.edits.edit import ONLY_ITS_SIZES
from dyt.hub.checkpoint import DOWNLOAD_OPTIONS, Checkpoint, Stored, library
from dyt.hub.peft_adapters import mark_loaded
from dyt.hub.restoration import Restoration, require_all_weights, restore
from dyt.hub.transformers_names import (
    class_named,
    key_renamer,
    require_version_5,
    with_special_floats,
)
from dyt.hub.transformers_saving import remember_owners, remove_marks

CONVERTS = "_dyt_converts"  # Marks a class whose `from_pretrained` puts the DyT layers in.
# Parts of a base model that only some heads make it build.
_OPTIONAL = re.compile(r"\b(pooler|mask_token|masked_spec_embed)\b")
_NO_CHANGE_OF_MODEL = {"_name_or_path", "architectures", "dtype", "transformers_version"}


def load(
    checkpoint: Checkpoint,
    settings: dict[str, Any],
    model_class: Any,
    trust_remote_code: bool,
    options: dict[str, Any],
) -> Any:
    """`settings` is config.json, without the keys that could make the library run code."""
    require_version_5()
    remove_marks(settings)
    stored = checkpoint.tensors("model", options.get("variant"))
    if checkpoint.record is None and not any(key.endswith(".alpha") for key in stored):
        raise checkpoint.not_converted()
    own = (*DOWNLOAD_OPTIONS, "quantization_config", "generation_config")
    passed = {name: options.pop(name) for name in own if name in options}
    wants_report = options.pop("output_loading_info", False)
    allows_new_sizes = options.pop("ignore_mismatched_sizes", False)
    dtype = options.pop("dtype") or "auto"

    base = model_class or _saved_class(checkpoint, settings, trust_remote_code)
    # A tower's part of the config names no class.
    saved_classes = settings.get("architectures")
    saved = _config(checkpoint, base, copy.deepcopy(settings), trust_remote_code, {})[0]
    config, options = _config(checkpoint, base, settings, trust_remote_code, options)
    if not issubclass(base, nn.Module):
        base, config = _chosen_by(base, config, trust_remote_code)
    is_saved_class = [base.__name__] == (saved_classes or [base.__name__])
    is_as_saved = is_saved_class and _essentials(config) == _essentials(saved)
    restorations = []

    def build(_: type, *args: Any, **kwargs: Any) -> Any:
        model = base(*args, **kwargs)
        restoration, found = convert(checkpoint, model, stored, options, is_as_saved)
        # With an adapter in the folder, the library reports on the adapter's keys alone.
        for tensor, key in restoration.added_tensors(found, checkpoint.path).items():
            if found[key].is_float32 and dtype == "auto":  # A half model may keep its DyTs so.
                tensor.data = tensor.data.float()
        restorations.append(restoration)
        return model

    # The subclass only lends its loader: the model is of the real class.
    members = {"__new__": build, "__module__": base.__module__, CONVERTS: True}
    loader: Any = type(base.__name__, (base,), members)
    options.setdefault("use_kernels", False)  # Kernels from the Hub are remote code.
    options.update(passed, use_safetensors=True, trust_remote_code=trust_remote_code)
    model, report = loader.from_pretrained(
        checkpoint.path,
        config=config,
        dtype=dtype,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        **options,
    )
    (restoration,) = restorations
    unfit = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    if restoration.record[CarriedStreams] and unfit - _of_new_heads(model, unfit):
        raise ValueError(f"the weights of {checkpoint.path} do not fit: {ONLY_ITS_SIZES}")
    _check(checkpoint.path, model, report, is_as_saved, allows_new_sizes)
    restoration.finish()
    remember_owners(model)
    mark_loaded(model)
    return (model, report) if wants_report else model


def convert(
    checkpoint: Checkpoint,
    model: nn.Module,
    stored: dict[str, Stored],
    options: dict[str, Any],
    is_whole: bool,
) -> tuple[Restoration, dict[str, Stored]]:
    """Also returns the stored tensors under the keys of `model`."""
    rename = key_renamer(model, options.get("key_mapping"))
    found = {rename(key): stored[key] for key in sorted(stored)}

    def locate(name: str) -> str:
        return rename(f"{name}.alpha").removesuffix(".alpha")

    return restore(checkpoint, model, found, locate, is_whole), found


def _saved_class(checkpoint: Checkpoint, settings: dict[str, Any], trust_remote_code: bool) -> Any:
    transformers = library("transformers")
    name = next(iter(settings.get("architectures") or []), None)
    for reference in (settings.get("auto_map") or {}).values():
        if isinstance(reference, str) and reference.endswith(f".{name}"):
            if trust_remote_code:
                return library("transformers.dynamic_module_utils").get_class_from_dynamic_module(
                    reference, checkpoint.path, **checkpoint.download
                )
            if not hasattr(transformers, str(name)):
                raise ValueError(
                    f"{checkpoint.path} needs Python code of its own ({reference}); read it, and "
                    "pass trust_remote_code=True to run it"
                )
    if (found := class_named(name, settings.get("model_type"))) is None:
        raise ValueError(
            f"the checkpoint's class, {name}, is not a model of transformers "
            f"{transformers.__version__}; pass the class as model_class"
        )
    return found


def _config(
    checkpoint: Checkpoint,
    base: Any,
    settings: dict[str, Any],
    trust_remote_code: bool,
    options: dict[str, Any],
) -> tuple[Any, dict[str, Any]]:
    """The config, and the options that it did not take."""
    given = options.pop("config", None)
    if given is not None and not isinstance(given, (str, os.PathLike)):
        remove_marks(given := copy.deepcopy(given))
        return given, options
    kind = getattr(base, "config_class", None)
    if kind is None:  # An Auto class. Only the class of this config is used.
        auto = library("transformers").AutoConfig
        trusted = trust_remote_code and "AutoConfig" in settings.get("auto_map", {})
        download = checkpoint.download
        kind = type(auto.from_pretrained(checkpoint.path, trust_remote_code=trusted, **download))
    if given is not None:
        config, options = kind.from_pretrained(given, return_unused_kwargs=True, **options)
        remove_marks(config)
        return config, options
    parts = [part for part in settings.values() if isinstance(part, dict)]
    if kind.base_config_key in settings:
        settings = settings[kind.base_config_key]
    elif settings.get("model_type") != kind.model_type:
        settings = next((p for p in parts if p.get("model_type") == kind.model_type), settings)
    options |= {"name_or_path": checkpoint.path, "return_unused_kwargs": True}
    config, unused = kind.from_dict(with_special_floats(kind, settings), **options)
    unused.pop("name_or_path", None)
    return config, unused


def _chosen_by(auto_class: Any, config: Any, trust_remote_code: bool) -> tuple[Any, Any]:
    """The class that an Auto class builds, and the part of the config that it gives it."""
    with torch.device("meta"):
        outline = auto_class.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)
    is_whole = type(outline.config) is type(config)
    return type(outline), config if is_whole else config.get_text_config()


def _essentials(config: Any) -> dict[str, Any]:
    return {k: v for k, v in config.to_dict().items() if k not in _NO_CHANGE_OF_MODEL}


def _check(
    path: str, model: Any, report: dict[str, Any], is_as_saved: bool, allows_new_sizes: bool
) -> None:
    """The library only warns of weights that it left random, or did not use."""
    missing, unexpected = set(report["missing_keys"]), set(report["unexpected_keys"])
    if not is_as_saved:
        missing -= _of_new_heads(model, missing)
        modules = dict(model.named_modules(remove_duplicate=False))
        unexpected = {k for k in unexpected if k.endswith(".alpha") and k[:-6] in modules}
    if not allows_new_sizes:
        missing |= {key for key, *_ in report["mismatched_keys"]}
    require_all_weights(path, missing, unexpected)


def _of_new_heads(model: Any, missing: set[str]) -> set[str]:
    """A head is outside the base model. Without one, it is a part with no table and no blocks."""
    heads = {key for key in missing if _OPTIONAL.search(key)}
    for name, part in model.named_children():
        if model.base_model is model:
            is_head = not any(isinstance(m, (nn.Embedding, nn.ModuleList)) for m in part.modules())
        else:
            is_head = part is not model.base_model
        if is_head:
            heads |= {key for key in missing if key.startswith(f"{name}.")}
    return heads | {key for key in missing if "." not in key}
