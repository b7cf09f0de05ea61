"""Keeps an optimizer's step from moving a small alpha by more than a share of itself.

Adam moves every value by about its learning rate. The recipe "auto" starts alpha at 0.1 or less,
beside a large weight, so at the high rates that scalars get beside Muon it would change its sign.
"""

from __future__ import annotations

import functools
import weakref
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from dyt.common.tensors import local_shard
from dyt.common.torch_internals import copy_each

LARGEST_STEP = 0.005

_layers: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_before: weakref.WeakKeyDictionary[Optimizer, list[tuple[list[Tensor], Tensor]]]
_before = weakref.WeakKeyDictionary()


def limit_steps(layer: nn.Module, is_limited: bool) -> None:
    if is_limited:
        _register_hooks()
        _layers.add(layer)
    else:
        _layers.discard(layer)


@functools.cache
def _register_hooks() -> None:
    register_optimizer_step_pre_hook(_remember)
    register_optimizer_step_post_hook(_limit)


def _remember(optimizer: Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling() or not _layers:
        return
    ours = {id(layer.alpha) for layer in list(_layers)}
    kinds: dict[object, list[Tensor]] = defaultdict(list)
    for group in optimizer.param_groups:
        for alpha in (local_shard(p) for p in group["params"] if id(p) in ours):
            kinds[alpha.device, alpha.dtype].append(alpha)
    # Joined, so that a GPU gets a few kernels for all the layers.
    _before[optimizer] = [(alphas, torch.cat(alphas)) for alphas in kinds.values()]


def _limit(optimizer: Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling():
        return
    for alphas, before in _before.pop(optimizer, ()):
        reach = LARGEST_STEP * before.abs()
        after = torch.cat(alphas).clamp(before - reach, before + reach)
        copy_each(alphas, after.split([len(alpha) for alpha in alphas]))
