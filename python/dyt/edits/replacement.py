"""Builds the DyT that mirrors a norm, and puts it in the norm's place."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import nn

from dyt.common.torch_internals import CALL_HOOKS, children_of, is_fsdp_managed
from dyt.edits.edit import Edit, Named, Rename, are_names, each_renamed
from dyt.layer import DyT
from dyt.model.norms import Norm, nearest_parameter
from dyt.model.recognition import memory_format, narrows_dtype

# The attributes of a DyT that a record stores as they are.
_SETTINGS = (
    *("squash", "channels_first", "per_channel"),
    *("init_alpha", "init_weight", "init_shift", "alpha_step"),
)


def make_dyt(norm: Norm, *, alpha: float, squash: str = "tanh", bias: bool | None = None) -> DyT:
    """A DyT with the norm's shape, layout, dtype, device, mode and values, in memory of its own.

    `bias=True` adds a bias that the norm lacked (and a weight of ones, if it lacked that too).
    """
    if not norm.convertible:
        raise ValueError(f"{norm.name or 'the model'} cannot become a DyT: {norm.skip_reason}")
    has_bias = norm.bias is not None if bias is None else bias
    layer = DyT(
        norm.normalized_shape,
        elementwise_affine=norm.weight is not None or has_bias,
        bias=has_bias,
        channels_first=norm.channels_first,
        squash=squash,
        eps=norm.eps,
        device=norm._neighbour.device,
        dtype=norm.dtype,
    )
    layer.start_at(alpha)  # set apart: a fitted alpha may be as small as an eps
    copy_dtype_and_format(norm.module, layer)
    own = list(norm.module.parameters())
    layer.requires_grad_(any(p.requires_grad for p in own) if own else _trains(norm))
    with torch.no_grad():
        for name, source in norm.parameter_names.items():
            parameter = getattr(layer, name)
            if parameter is not None:
                parameter.copy_(getattr(norm, name))
                parameter.requires_grad_(norm.module.get_parameter(source).requires_grad)
    return layer.train(norm.module.training)


def copy_dtype_and_format(norm: nn.Module, layer: DyT) -> None:
    """Has the layer hand on the dtype and the memory format that the norm did."""
    if isinstance(norm, DyT):
        layer.narrows_dtype, layer.memory_format = norm.narrows_dtype, norm.memory_format
        return
    layer.narrows_dtype = narrows_dtype(norm, layer.normalized_shape)
    if layer.channels_first:
        layer.memory_format = memory_format(norm, layer.normalized_shape)


def _trains(norm: Norm) -> bool:
    """A norm with no parameters of its own is frozen if its neighbour is."""
    return norm._neighbour.requires_grad or not isinstance(norm._neighbour, nn.Parameter)


def swap(model: nn.Module, layers: Mapping[str, nn.Module]) -> None:
    successors: dict[nn.Module, nn.Module] = {}
    for name, layer in layers.items():
        if not isinstance(layer, nn.Module):
            raise TypeError(f"the layer for {name} must be a module, got {type(layer).__name__}")
        try:
            old = model.get_submodule(name)
        except AttributeError:
            old = model
        if old is model:
            raise ValueError(f"the model has no submodule named {name!r}")
        if successors.setdefault(old, layer) is not layer:
            raise ValueError(f"{name} is a shared module, and was given two different layers")
        if getattr(getattr(old, "_hf_hook", None), "offload", False):
            raise ValueError(f"{name} is offloaded; convert the model before dispatching it")

    for parent in list(model.modules()):
        for key, child in children_of(parent).items():
            if child in successors:
                children_of(parent)[key] = successors[child]
    for old, layer in successors.items():
        _carry_hooks(old, layer)
    _turn_off_nested_tensors(model)


def _carry_hooks(old: nn.Module, layer: nn.Module) -> None:
    if not any(getattr(layer, table) for table in CALL_HOOKS):
        for table in CALL_HOOKS:  # The same dicts, so that the user's handles still remove them.
            setattr(layer, table, getattr(old, table))
    if hasattr(old, "_hf_hook") and not hasattr(layer, "_hf_hook"):
        importlib.import_module("accelerate.hooks").add_hook_to_module(layer, old._hf_hook)


def _turn_off_nested_tensors(model: nn.Module) -> None:
    """torch.nn's encoder would pack a padded batch into one, and DyT then runs once a sequence."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder) and any(
            isinstance(inner, DyT) for inner in module.modules()
        ):
            module.use_nested_tensor = False


def refuse_if_distributed(model: nn.Module, verb: str = "convert") -> None:
    for name, module in model.named_modules():
        is_sharded = is_fsdp_managed(module) or any(
            hasattr(p, "device_mesh") for p in module.parameters(recurse=False)
        )
        if is_sharded or isinstance(module, nn.parallel.DistributedDataParallel):
            raise ValueError(
                f"{name or 'the model'} is already distributed (DDP, FSDP or DTensor), so new "
                f"layers would drift apart between ranks; {verb} first, then distribute"
            )


class ReplacedNorms(Edit):
    """Each DyT, with its form and its starting values."""

    FIELD, REQUIRED_SINCE = "layers", 1
    FORM: ClassVar[Any] = [
        {
            "names": are_names,
            "shape": [lambda size: type(size) is int and size > 0],
            "squash": str,
            "weight": bool,
            "bias": bool,
            "channels_first": bool,
            "init_alpha": int | float,
            "init_weight": int | float,
            "init_shift": int | float | None,
            "alpha_step": int | float | None,
            "per_channel": bool | None,
        }
    ]

    @staticmethod
    def describe(modules: Named) -> Any:
        names: dict[DyT, list[str]] = {}
        for name, module in modules:
            if isinstance(module, DyT):
                names.setdefault(module, []).append(name)
        return [
            {
                "names": paths,
                "shape": list(layer.normalized_shape),
                "weight": layer.weight is not None,
                "bias": layer.bias is not None,
                **{key: getattr(layer, key) for key in _SETTINGS},
            }
            for layer, paths in names.items()
        ]

    def renamed(self, rename: Rename) -> Any:
        entries = (entry | {"names": each_renamed(entry["names"], rename)} for entry in self.value)
        return [entry for entry in entries if entry["names"]]

    def apply(self, model: nn.Module, originals: Mapping[str, nn.Module]) -> None:
        layers: dict[str, nn.Module] = {}
        for entry in self.value:
            first = entry["names"][0]
            self.added.append(_build(entry, originals[first], nearest_parameter(model, first)))
            layers |= dict.fromkeys(entry["names"], self.added[-1])
        swap(model, layers)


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
