"""dyt.calibrate: replaces each norm of a trained model with the DyT that fits it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from dyt._core.fit import Curve
from dyt.layer import DyT
from dyt.ops.checks import check_squash
from dyt.surgery import Norm, find_norms, make_dyt, replace_norms
from dyt.surgery.choices import Selection, select
from dyt.trained import curves
from dyt.trained.batches import (
    Batch,
    check_model,
    checked,
    device_of,
    evaluating,
    run_watched,
    sent_to,
)
from dyt.trained.lockstep import Pass

Model = TypeVar("Model", bound=nn.Module)
_Paused = Pass[tuple[Norm, Tensor]]

MAX_BATCHES = 32
# Tokens with this many times the usual sigma are left to saturate, and stay out of the fit.
_MASSIVE = 3


def calibrate(
    model: Model,
    batches: Iterable[Batch],
    *,
    keep: Selection = None,
    squash: str = "tanh",
    progress: Callable[[int, int], None] | None = None,
) -> Model:
    """Converts a trained model in place, and returns it. If this fails, nothing has changed.

    The norms are fitted in order of execution. Each DyT is fitted from what it receives in the
    converted model to what its norm gave in the original, so it also makes up for some of the
    error before it. That is a start for `dyt.distill`, and seldom a finished model.

    Args:
        model: Any module.
        batches: Dicts of keyword arguments for the model. The first 32 are used, all in memory at
            once; a few thousand tokens are enough. Padding is left out where a batch has a mask.
        keep: Norms to leave as they are: names, patterns such as "*.ln_f", roles or a function.
        squash: As for `dyt.DyT`.
        progress: Called after each norm with the number done, and the number in all.
    """
    check_model(model)
    check_squash(squash)
    used = list(itertools.islice(checked(batches), MAX_BATCHES))
    norms = norms_to_replace(model, used[0], keep)
    with evaluating(model):
        layers = _fit_in_order(model, used, norms, squash, progress or (lambda *_: None))
    for norm, layer in layers.items():
        layer.train(norm.module.training)
    replace_norms(model, {norm.name: layer for norm, layer in layers.items()})
    return model


def norms_to_replace(model: nn.Module, batch: Batch, keep: Selection) -> list[Norm]:
    """Every LayerNorm and RMSNorm for which a DyT can stand, less those that `keep` names."""
    norms = find_norms(model, sent_to(model, batch))
    kept = select("keep", keep, norms, model)
    chosen = [n for n in norms if n.kind in curves.KINDS and n.convertible and n not in kept]
    if not chosen:
        raise ValueError(
            "there is nothing to convert: "
            + ("every norm is kept" if kept else "the model has no LayerNorm or RMSNorm to replace")
        )
    return chosen


def _fit_in_order(
    model: nn.Module,
    batches: list[Batch],
    norms: list[Norm],
    squash: str,
    progress: Callable[[int, int], None],
) -> dict[Norm, DyT]:
    """Runs each batch twice, side by side: through the norms, and through the DyTs so far."""
    layers: dict[Norm, DyT] = {}
    forwards = [functools.partial(run_watched, model, batch) for batch in batches]
    originals = [_Paused(forward, device_of(model)) for forward in forwards]
    converted = [_Paused(forward, device_of(model)) for forward in forwards]

    def pause(norm: Norm, _: nn.Module, args: Any, kwargs: Any) -> None:
        current = threading.current_thread()
        if isinstance(current, Pass) and norm not in layers:
            current.pause((norm, curves.first_input(args, kwargs)))

    def substitute(norm: Norm, _: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Any:
        if norm in layers and threading.current_thread() in converted:
            return layers[norm](curves.first_input(args, kwargs))
        return output

    with contextlib.ExitStack() as cleanup:
        for norm in norms:
            before, after = functools.partial(pause, norm), functools.partial(substitute, norm)
            cleanup.enter_context(norm.module.register_forward_pre_hook(before, with_kwargs=True))
            cleanup.enter_context(
                norm.module.register_forward_hook(after, with_kwargs=True, prepend=True)
            )
        for each in (*originals, *converted):
            cleanup.callback(each.close)
            each.advance()

        while waiting := {each.stop[0] for each in converted if each.stop}:
            norm = min(waiting, key=norms.index)
            curve, tokens = curves.new_curve(norm, _MASSIVE), 0
            for batch, ours, theirs in zip(batches, converted, originals, strict=True):
                if (x := _input_at(ours, norm)) is not None:
                    rows, _ = curves.real_rows(norm, x, model, batch)
                    curves.add(curve, norm, rows, _original_rows(theirs, norm, x, model, batch))
                    tokens += len(rows)
            if tokens < 2:
                raise ValueError(f"{norm.name} saw {tokens} tokens that are not padding; pass more")
            layers[norm] = _fitted_layer(norm, curve, squash)
            progress(len(layers), len(norms))
            for each in (*originals, *converted):
                while each.stop and each.stop[0] in layers:
                    each.advance()
    if not layers:
        raise ValueError("no norm ran on these batches; pass some that reach the norms")
    return layers


def _input_at(paused: _Paused, norm: Norm) -> Tensor | None:
    return paused.stop[1] if paused.stop and paused.stop[0] is norm else None


def _original_rows(
    original: _Paused, norm: Norm, x: Tensor, model: nn.Module, batch: Batch
) -> Tensor | None:
    """None if the two passes have parted, as when a router chose other tokens for an expert."""
    theirs = _input_at(original, norm)
    if theirs is None or theirs.shape != x.shape:
        return None
    return curves.real_rows(norm, theirs, model, batch)[0]


def _fitted_layer(norm: Norm, curve: Curve, squash: str) -> DyT:
    fit = curve.fit_layer(squash, True)
    # The fit needs a weight and a bias, also where the norm had none.
    layer = make_dyt(norm, alpha=fit.alpha, squash=squash, bias=True)
    assert layer.weight is not None
    assert layer.bias is not None
    with torch.no_grad():
        gain = layer.weight.float()
        weight, bias = (gain.new_tensor(v).view_as(gain) for v in (fit.weight, fit.bias))
        layer.bias.copy_(gain * bias + layer.bias)
        layer.weight.copy_(gain * weight)
    if not all(parameter.isfinite().all() for parameter in layer.parameters()):
        raise ValueError(f"the fit of {norm.name} overflows {norm.dtype}; calibrate in float32")
    return layer
