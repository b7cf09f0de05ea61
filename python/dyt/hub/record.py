"""The record of a conversion, kept in the model's config so that `save_pretrained` writes it."""

from __future__ import annotations

import copy
import gc
import sys
import weakref
from collections.abc import Mapping
from typing import Any

from torch import nn

from dyt.analysis.made_up_inputs import comes_from
from dyt.layer import DyT
from dyt.surgery.added_bias import has_added_bias
from dyt.surgery.embedding_scale import ATTRIBUTE
from dyt.surgery.fold_guards import is_folded
from dyt.surgery.replacement import refuse_if_distributed, swap

KEY = "dyt"
VERSION = 3  # the newest; a record is written in the oldest version that can hold it
# Each library stops at a value that it does not know under these keys, and prints it.
TRANSFORMERS_GUARD = "transformers_weights"
DIFFUSERS_GUARD = "quantization_config"
ALIASES = "attribute_map"
NOTICE = "dyt_notice"
_ADVICE = "this model has DyT layers, so load it with dyt.from_pretrained"

_ENCLOSING: weakref.WeakKeyDictionary[nn.Module, list[weakref.ref[nn.Module]]]
_ENCLOSING = weakref.WeakKeyDictionary()


def describe(model: nn.Module) -> dict[str, Any] | None:
    """The record of the DyT layers and embedding scales in `model`, or None if it has none."""
    layers: dict[nn.Module, dict[str, Any]] = {}
    scales, parts, biases = {}, {}, []
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, DyT):
            layers.setdefault(module, _describe_layer(module))["names"].append(name)
        elif ATTRIBUTE in module._modules:
            scales[name] = getattr(module, ATTRIBUTE).init_scale or 0.0
        elif has_added_bias(module):
            biases.append(name)
        elif _is_transformers_model(module):
            parts[name] = type(module).__name__.removeprefix("FSDP")
    if not (layers or scales or biases):
        return None
    record = {
        "version": 1,
        "layers": list(layers.values()),
        "embedding_scales": scales,
        "parts": parts,
    }
    folded = [name for name, module in model.named_modules() if is_folded(module)]
    if folded or any("init_shift" in entry for entry in layers.values()):
        return record | {"version": 3, "added_biases": biases, "folded": folded}
    return record | {"version": 2, "added_biases": biases} if biases else record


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
    } | ({} if layer.init_shift is None else {"init_shift": layer.init_shift})


def replace_norms(model: nn.Module, layers: Mapping[str, nn.Module]) -> None:
    """Puts each layer at the named path, and wherever else the module now there is registered.

    All or nothing. Hooks move to the new layer, and the record that `save_pretrained` writes is
    brought up to date.
    """
    refuse_if_distributed(model)
    swap(model, layers)
    update_records(model)


def update_records(model: nn.Module) -> None:
    """Rewrites the record of every savable model inside `model` or around it."""
    if model not in _ENCLOSING:
        enclosing = _enclosing_models(model)
        _ENCLOSING[model] = [weakref.ref(outer) for outer in enclosing]
        for root in enclosing or [model]:
            _unshare_configs(root)
    for root in [outer for ref in _ENCLOSING[model] if (outer := ref()) is not None] or [model]:
        write_records(root)


def write_records(root: nn.Module) -> None:
    written: set[int] = set()
    for module in root.modules():  # Outer models come first, and one config may serve several.
        if _is_transformers_model(module) and id(module.config) not in written:
            written.add(id(module.config))
            _write_for_transformers(module.config, describe(module))
        elif comes_from(module, "diffusers", "ModelMixin") and (record := describe(module)):
            guard = module.config.get(DIFFUSERS_GUARD) or {"quant_method": _ADVICE}  # type: ignore[union-attr, operator]
            module.register_to_config(**{KEY: record, DIFFUSERS_GUARD: guard})  # type: ignore[operator]


def _write_for_transformers(config: Any, record: dict[str, Any] | None) -> None:
    """The guard is an alias, because transformers deletes the key itself before it saves.

    Other ways to stop a load either stop AutoTokenizer too, or miss the concrete classes.
    """
    settings = vars(config)
    if settings.pop(KEY, None) is not None:
        for name in (ALIASES, NOTICE):
            settings.pop(name, None)
    if record is not None:
        settings.pop(TRANSFORMERS_GUARD, None)
        aliases = {**config.attribute_map, TRANSFORMERS_GUARD: NOTICE}
        settings.update({KEY: record, NOTICE: _ADVICE, ALIASES: aliases})


def _is_transformers_model(module: nn.Module) -> bool:
    return comes_from(module, "transformers", "PreTrainedModel")


def _enclosing_models(part: nn.Module) -> list[nn.Module]:
    """The outermost savable models that contain `part`.

    After `convert(model.encoder)`, `model.save_pretrained` must write a record too. Modules do not
    know their parents, so the live objects are searched, once for each converted model.
    """
    libraries = {
        "transformers.modeling_utils": "PreTrainedModel",
        "diffusers.models.modeling_utils": "ModelMixin",
    }
    classes = [getattr(sys.modules[m], name) for m, name in libraries.items() if m in sys.modules]
    if not classes or not any(isinstance(holder, dict) for holder in gc.get_referrers(part)):
        return []
    for base in classes:
        classes.extend(base.__subclasses__())
    savable = set(classes)
    models = (x for x in gc.get_objects() if type(x) in savable and "_modules" in vars(x))
    around = [model for model in models if model is not part and part in model.modules()]
    return [m for m in around if not any(o is not m and m in o.modules() for o in around)]


def _unshare_configs(root: nn.Module) -> None:
    """Gives `root` configs of its own: a baseline built from the same one must not be marked."""
    copies: dict[int, Any] = {}
    for module in root.modules():
        if _is_transformers_model(module):
            copy.deepcopy(module.config, copies)
    for module in root.modules():
        for name, value in vars(module).items():
            if id(value) in copies and hasattr(value, "model_type"):
                vars(module)[name] = copies[id(value)]
