"""Keeps an optimizer's step from moving a small alpha by more than a share of itself.

Adam moves every value by about its learning rate. The recipe "auto" starts alpha at 0.1 or less,
beside a large weight, so at the high rates that scalars get beside Muon it would change its sign.
It is an error if the optimizer holds another tensor in alpha's place, out of the limit's reach.
"""

from __future__ import annotations

import functools
import weakref
from collections import defaultdict
from collections.abc import Iterator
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
# For each layer, the optimizer that last held its alpha; or, while none does, a watch on it.
_holders: weakref.WeakKeyDictionary[nn.Module, weakref.ref[Optimizer]] = weakref.WeakKeyDictionary()
_watches: weakref.WeakKeyDictionary[nn.Module, _Watch] = weakref.WeakKeyDictionary()
# Optimizers that move alpha by a rule of their own, as distillation's does.
unlimited: weakref.WeakSet[Optimizer] = weakref.WeakSet()

_HIDDEN = (
    "the optimizer trains a DyT's alpha through another tensor, such as a master weight or a flat "
    "buffer, so alpha_step cannot limit its steps. Give the optimizer the model's own parameters, "
    "in float32 under autocast or FSDP2; or set alpha_step = None on each DyT, to train without "
    "the limit that the recipe 'auto' counts on"
)


class _Watch:
    """Raises if an alpha that no optimizer holds moves too far from one gradient to the next.

    An average of the weights moves too, but gets no gradient.
    """

    def __init__(self, alpha: Tensor, share: float) -> None:
        self.alpha_id, self._share, self.has_stepped = id(alpha), share, False
        self._last = None if alpha.grad is None else local_shard(alpha).to("cpu", copy=True)
        self.remove = alpha.register_post_accumulate_grad_hook(self._check).remove

    def _check(self, alpha: Tensor) -> None:
        last, self._last = self._last, local_shard(alpha).to("cpu", copy=True)
        has_stepped, self.has_stepped = self.has_stepped, False
        if not has_stepped or last is None or last.dtype != alpha.dtype:
            return
        if ((self._last - last).abs() > self._share * last.abs()).any():
            raise RuntimeError(_HIDDEN)


def limit_steps(layer: nn.Module, share: float | None) -> None:
    _stop_watching(layer)
    if share is None:
        _shares.pop(layer, None)
    elif share >= 0:
        _register_hooks()
        _shares[layer] = share
    else:
        raise ValueError(f"alpha_step must be None or at least 0, but is {share}")


@functools.cache
def _register_hooks() -> None:
    # A compiled step runs them eagerly. `disable` imports the compiler, as an optimizer has.
    register_optimizer_step_pre_hook(lambda step, *_: torch.compiler.disable(_remember)(step))
    register_optimizer_step_post_hook(lambda step, *_: torch.compiler.disable(_limit)(step))


def _remember(optimizer: Optimizer) -> None:
    if not _shares or optimizer in unlimited:
        return
    held = {id(p) for group in optimizer.param_groups for p in group["params"]}
    kinds: dict[tuple[object, object, float], list[Tensor]] = defaultdict(list)
    for layer, share in list(_shares.items()):
        alpha: Any = layer.alpha
        if id(alpha) in held:
            kinds[alpha.device, alpha.dtype, share].append(local_shard(alpha).view(-1))
            _holders[layer] = weakref.ref(optimizer)
            _stop_watching(layer)
        elif not alpha.is_leaf:
            if not held.isdisjoint(_sources(alpha.grad_fn)):
                raise RuntimeError(_HIDDEN)
        elif (
            alpha.requires_grad
            and not alpha.is_meta
            and not (layer in _holders and _holders[layer]())
        ):
            if layer not in _watches or _watches[layer].alpha_id != id(alpha):
                _stop_watching(layer)
                _watches[layer] = _Watch(alpha, share)
            _watches[layer].has_stepped = True
    # Joined, so that a GPU gets a few kernels for all the layers.
    _before[optimizer] = [(each, torch.cat(each), share) for (*_, share), each in kinds.items()]


def _limit(optimizer: Optimizer) -> None:
    for alphas, before, share in _before.pop(optimizer, ()):
        reach = share * before.abs()
        after = torch.cat(alphas).clamp(before - reach, before + reach)
        copy_each(alphas, after.split([len(alpha) for alpha in alphas]))


def _stop_watching(layer: nn.Module) -> None:
    if watch := _watches.pop(layer, None):
        watch.remove()


def _sources(node: Any) -> Iterator[int]:
    """The ids of the parameters from which an autograd node's result was computed."""
    if hasattr(node, "variable"):
        yield id(node.variable)
    for earlier, _ in getattr(node, "next_functions", ()):
        yield from _sources(earlier)
