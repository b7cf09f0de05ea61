"""All that dyt uses of transformers beyond its documented interface.

transformers renames modules between versions, and keeps its files in the old names. A record has
the file's names, and goes through the same renaming as the weights.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from dyt.hub.checkpoint import library


def class_named(name: object, model_type: object) -> Any:
    """A model class of transformers, or None. It does not export parts such as WhisperEncoder."""
    transformers = library("transformers")
    modules = [transformers]
    if isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING:
        whole = transformers.MODEL_MAPPING.get(transformers.CONFIG_MAPPING[model_type], None)
        modules.append(inspect.getmodule(whole))
    for module in modules:
        found = getattr(module, str(name), None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    return None


def require_version_5() -> None:
    if (version := library("transformers").__version__).startswith("4."):
        raise ImportError(
            f"loading a model with DyT layers needs transformers 5, but this is {version}: "
            "pip install --upgrade transformers"
        )


def names_in_file(model: nn.Module, paths: list[str]) -> dict[str, str]:
    """What `save_pretrained` will call each of these modules."""
    probes = {f"{path}.alpha": torch.tensor([i], device="cpu") for i, path in enumerate(paths)}
    names = dict(zip(paths, paths, strict=True))
    try:
        stored = library("transformers.core_model_loading").revert_weight_conversion(model, probes)
    except (ImportError, AttributeError, KeyError, IndexError, RuntimeError, ValueError):
        # Version 4, or a rule that joins tensors. Loading tries the plain paths too.
        return names
    return names | {
        paths[int(index)]: key.removesuffix(".alpha")
        for key, index in stored.items()
        if key.endswith(".alpha") and index.numel() == 1
    }


def key_renamer(model: Any, key_mapping: dict[str, str] | None) -> Callable[[str], str]:
    """Returns a function that gives the key of `model` into which a file's key is loaded."""
    loading = library("transformers.core_model_loading")
    mapping = library("transformers.conversion_mapping")
    rules = mapping.get_model_conversion_mapping(model, key_mapping)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    owners = _Owners(model.named_modules(remove_duplicate=False))

    def rename(key: str) -> str:
        for steps in ((renamings, converters), ([], [])):
            new: str = loading.rename_source_key(key, *steps, model.base_model_prefix, owners)[0]
            if owners.get(new) is not None:
                return new
        return key

    return rename


class _Owners(dict[str, nn.Module]):
    """Stands for a state dict that has every key of each module, also those that dyt adds."""

    def get(self, key: str, default: Any = None) -> Any:
        return super().get(key.partition(".dyt_")[0] if ".dyt_" in key else key.rpartition(".")[0])


def auto_classes(config: Any) -> dict[str, tuple[type, ...]]:
    """The name of each Auto class that takes this config, and the models that it may build."""
    found = {}
    for name, auto in vars(library("transformers.models.auto.modeling_auto")).items():
        mapping = getattr(auto, "_model_mapping", None) if name.startswith("Auto") else None
        if mapping is not None and type(config) in mapping:
            models = mapping[type(config)]
            found[name] = tuple(models) if isinstance(models, (list, tuple)) else (models,)
    return found


def with_special_floats(config_class: Any, settings: dict[str, Any]) -> Any:
    """JSON has no infinity, so a config's file holds a tagged object."""
    return config_class._decode_special_floats(settings)


def adapter_arguments(path: str) -> dict[str, Any]:
    """The `adapter_kwargs` with which `from_pretrained` adds an adapter from another folder."""
    return {"_adapter_model_path": path}


class AutoTarget:
    """A base for what an Auto class finds through `auto_map`, in the place of a model's class."""

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """A real class would be marked as remote code, for every model of the process."""

    @classmethod
    def from_config(cls, config: Any, **options: Any) -> Any:
        raise NotImplementedError

    @classmethod
    def _from_config(cls, config: Any, **options: Any) -> Any:
        return cls.from_config(config, **options)
