"""Keeps weight decay away from DyT's parameters."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from dyt.edits.embedding_scale import EmbeddingScale
from dyt.hub.patching import wraps_library
from dyt.layer import DyT

Trainer = TypeVar("Trainer")


def added_modules(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that a conversion adds, by name."""
    return {n: m for n, m in model.named_modules() if isinstance(m, (DyT, EmbeddingScale))}


def _added_parameters(model: nn.Module) -> set[int]:
    return {id(p) for module in added_modules(model).values() for p in module.parameters()}


def param_groups(model: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """Builds an optimizer's parameter groups, with no weight decay on DyT's parameters.

    Exempt are all of DyT's and the embedding scale and, as is usual, every other vector or scalar
    (biases, remaining norms) and what a timm model's `no_weight_decay()` names. Frozen parameters
    are left out. Call it after converting, and after FSDP2.

    Args:
        model: The converted model.
        weight_decay: The decay of the parameters that are not exempt.

    Returns:
        Two groups: the parameters that decay, then those that do not.

    Raises:
        TypeError: `model` is not a module.
        ValueError: `weight_decay` is negative or not finite.

    Examples:
        >>> import torch, dyt
        >>> model = torch.nn.Sequential(dyt.DyT(8), torch.nn.Linear(8, 2))
        >>> optimizer = torch.optim.AdamW(dyt.param_groups(model, 0.1))
        >>> [(len(group["params"]), group["weight_decay"]) for group in optimizer.param_groups]
        [(1, 0.1), (4, 0.0)]
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if not 0 <= weight_decay < math.inf:
        raise ValueError(f"weight_decay must be finite and >= 0, got {weight_decay!r}")
    exempt = _added_parameters(model)
    for module in model.modules():
        if callable(listed := getattr(module, "no_weight_decay", None)):
            names = set(listed())
            exempt.update(id(p) for name, p in module.named_parameters() if name in names)
    decayed: list[nn.Parameter] = []
    spared: list[nn.Parameter] = []
    for parameter in model.parameters():
        if parameter.requires_grad:
            is_exempt = parameter.ndim <= 1 or id(parameter) in exempt
            (spared if is_exempt else decayed).append(parameter)
    return [
        {"params": decayed, "weight_decay": weight_decay},
        {"params": spared, "weight_decay": 0.0},
    ]


def _without_added(names: list[str], model: nn.Module) -> list[str]:
    added = tuple(f"{name}." if name else "" for name in added_modules(model))
    return [name for name in names if not name.startswith(added)]


@wraps_library("transformers.trainer", "Trainer.get_decay_parameter_names")
def _decayed_names(usual: Callable[..., list[str]], trainer: Any, model: nn.Module) -> list[str]:
    """The Trainer spares norms by their class and name, and would miss the DyTs in GPT-2."""
    return _without_added(usual(trainer, model), model)


def exempt_from_decay(trainer: Trainer) -> Trainer:
    """Turns off weight decay for DyT's parameters in a subclass of transformers' `Trainer`.

    Only one that writes its own `get_decay_parameter_names` needs it. Any other `Trainer` spares
    them already.

    Args:
        trainer: A `Trainer` that has not built its optimizer yet.

    Returns:
        The same trainer.

    Raises:
        TypeError: `trainer` is not a `Trainer`.
        ValueError: It already has an optimizer.

    Examples:
        >>> import tempfile, torch, transformers, dyt
        >>> model = torch.nn.Sequential(dyt.DyT(8), torch.nn.Linear(8, 2))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     arguments = transformers.TrainingArguments(folder, weight_decay=0.1)
        ...     trainer = dyt.exempt_from_decay(transformers.Trainer(model, arguments))
        >>> trainer.get_decay_parameter_names(model)
        ['1.weight']
    """
    usual = getattr(trainer, "get_decay_parameter_names", None)
    if usual is None:
        raise TypeError(f"trainer must be a transformers Trainer, got {type(trainer).__name__}")
    if getattr(trainer, "optimizer", None) is not None:
        raise ValueError(
            "the trainer already has an optimizer; call this before train(), or build that "
            "optimizer from dyt.param_groups"
        )
    vars(trainer)["get_decay_parameter_names"] = lambda model: _without_added(usual(model), model)
    return trainer
