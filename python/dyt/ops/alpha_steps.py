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

_shares: weakref.WeakKeyDictionary[nn.Module, float] = weakref.WeakKeyDictionary()
_before: weakref.WeakKeyDictionary[Optimizer, list[tuple[list[Tensor], Tensor, float]]]
_before = weakref.WeakKeyDictionary()


def limit_steps(layer: nn.Module, share: float | None) -> None:
    if share is None:
        _shares.pop(layer, None)
    elif share >= 0:
        _register_hooks()
        _shares[layer] = share
    else:
        raise ValueError(f"alpha_step must be None or at least 0, but is {share}")


@functools.cache
def _register_hooks() -> None:
    register_optimizer_step_pre_hook(_remember)
    register_optimizer_step_post_hook(_limit)


def _remember(optimizer: Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling() or not _shares:
        return
    ours = {id(layer.alpha): share for layer, share in list(_shares.items())}
    kinds: dict[tuple[object, object, float], list[Tensor]] = defaultdict(list)
    for group in optimizer.param_groups:
        for alpha in (p for p in group["params"] if id(p) in ours):
            kinds[alpha.device, alpha.dtype, ours[id(alpha)]].append(local_shard(alpha))
    # Joined, so that a GPU gets a few kernels for all the layers.
    _before[optimizer] = [(each, torch.cat(each), share) for (*_, share), each in kinds.items()]


def _limit(optimizer: Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling():
        return
    for alphas, before, share in _before.pop(optimizer, ()):
        reach = share * before.abs()
        after = torch.cat(alphas).clamp(before - reach, before + reach)
        copy_each(alphas, after.split([len(alpha) for alpha in alphas]))
