"""dyt.calibrate: replaces each norm of a trained model with the DyT that fits it."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from torch import Tensor, nn

from dyt.analysis.batches import Batch, Call, check_model, looking, run_watched, sent_to, watching
from dyt.analysis.made_up_inputs import comes_from
from dyt.analysis.norms import Norm, find_norms
from dyt.analysis.padding import Padding
from dyt.analysis.selection import Selection, select
from dyt.hub.record import replace_norms
from dyt.ops.checks import check_squash
from dyt.post_training import curves
from dyt.post_training.feedback import steadied
from dyt.post_training.fitting import Fit, Layers, LeastSquaresFit, fit_layers, follow
from dyt.post_training.promise import best_of
from dyt.post_training.sample import all_of, draw
from dyt.surgery.replacement import make_dyt

Model = TypeVar("Model", bound=nn.Module)

_log = logging.getLogger("dyt")

_FITTED_BATCHES, _CHECKED_BATCHES = 32, 8
_PLAIN_ALPHA = 0.5
_LIBRARIES = ("transformers", "timm", "diffusers")


def calibrate(
    model: Model,
    batches: Iterable[Batch],
    *,
    keep: Selection = None,
    squash: str = "tanh",
    progress: Callable[[int, int], None] | None = None,
) -> Model:
    """Replaces each norm of a trained model with a DyT that is fitted to it, in place.

    The norms are fitted in order of execution. Each DyT is fitted from what it receives in the
    converted model to what its norm gave in the original, so it also makes up for some of the
    error before it. That is a start for `dyt.distill`, and seldom a finished model. Should the
    plain swap (alpha 0.5, with the norm's weight and bias) come closer, you get that.

    Args:
        model: Any module.
        batches: Dicts of keyword arguments for the model, in any order. A sample of 32 is fitted
            on, drawn from all of them, or from the first 2,048 if `batches` has no length.
            Padding is left out where a batch has a mask.
        keep: Norms to leave as they are: names, patterns such as "*.ln_f", roles or a function.
        squash: As for `dyt.DyT`.
        progress: Called after each norm with the number done, and the number in all.

    Returns:
        The model. After an error it is as it was.

    Raises:
        TypeError: `batches` does not give dicts.
        ValueError: There is nothing to convert, or no batch reaches a norm that is not kept. Such
            a norm stays, and is logged, if it is in an expert or in a model of transformers, timm
            or diffusers, which often have parts that a task does not use.

    Examples:
        >>> import torch, dyt
        >>> model = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        >>> model = dyt.calibrate(model, [{"src": torch.randn(4, 8, 16)}])
        >>> type(model.norm1).__name__
        'DyT'
    """
    check_model(model)
    check_squash(squash)
    first, sample = draw(batches, _FITTED_BATCHES + _CHECKED_BATCHES)
    used = sample[:_FITTED_BATCHES]
    norms = _survey(model, first, used, batches, keep)

    padding = Padding(model, norms)
    routes = [follow(model, batch, norms, padding) for batch in used]
    total = len({module for route in routes for module, _ in route.real})

    def fitted(kind: type[Fit], report: Callable[[int, int], None] | None = None) -> Layers:
        new_fit = functools.partial(kind, squash=squash)
        layers = fit_layers(model, routes, norms, new_fit, lambda n: report and report(n, total))
        return steadied(model, routes, norms, layers)

    layers = fitted(Fit, progress)
    if not layers:
        raise ValueError("no norm saw 2 tokens that are not padding; pass batches that reach them")
    _account_for(model, [norm for module, norm in norms.items() if module not in layers])
    swap = {m: make_dyt(norms[m], alpha=_PLAIN_ALPHA, squash=squash, bias=True) for m in layers}
    checked = sample[-_CHECKED_BATCHES:]
    layers = best_of(model, checked, layers, lambda: layers | fitted(LeastSquaresFit), swap)
    replace_norms(model, {norms[m].name: layer.train(m.training) for m, layer in layers.items()})
    return model


def norms_to_replace(model: nn.Module, batch: Batch, keep: Selection) -> list[Norm]:
    """Every LayerNorm and RMSNorm for which a DyT can stand, less those that `keep` names."""
    return _chosen(model, find_norms(model, sent_to(model, batch)), keep)


def _chosen(model: nn.Module, norms: list[Norm], keep: Selection) -> list[Norm]:
    kept = select("keep", keep, norms, model)
    chosen = [n for n in norms if n.can_be_fitted and n not in kept]
    if not chosen:
        raise ValueError(
            "there is nothing to convert: "
            + ("every norm is kept" if kept else "the model has no LayerNorm or RMSNorm to replace")
        )
    return chosen


def _survey(
    model: nn.Module, first: Batch, used: list[Batch], batches: Iterable[Batch], keep: Selection
) -> dict[nn.Module, Norm]:
    """The norms to replace, each as a batch that reaches it shows it. This may add to `used`."""
    keep = list(keep) if isinstance(keep, Iterator) else keep
    norms = {norm.module: norm for norm in find_norms(model, sent_to(model, first))}
    unseen = set(norms)

    def reaches_more(batch: Batch) -> bool:
        reached: set[nn.Module] = set()

        def see(call: Call, x: Tensor) -> None:
            reached.add(call[0])
            if (norm := norms[call[0]]).convertible and norm.role != "unknown":
                curves.tokens_of(norm, x)  # which names a norm that a batch does not fit

        with looking(model), watching(unseen, see):
            run_watched(model, batch)
        if any(norms[module].role == "unknown" for module in reached):
            traced = find_norms(model, sent_to(model, batch))
            norms.update({norm.module: norm for norm in traced if norm.module in reached})
        unseen.difference_update(reached)
        return bool(reached)

    def is_missing() -> bool:
        chosen = _chosen(model, list(norms.values()), keep) if unseen else []
        return any(norm.module in unseen and not _may_be_idle(model, norm) for norm in chosen)

    for batch in used:
        if unseen:
            reaches_more(batch)
    if len(used) == _FITTED_BATCHES and not isinstance(batches, Iterator) and is_missing():
        for batch in all_of(batches):  # A rare branch may have slipped through the sample.
            if reaches_more(batch):
                used.append(batch)
                if not is_missing():
                    break
    return {norm.module: norm for norm in _chosen(model, list(norms.values()), keep)}


def _may_be_idle(model: nn.Module, norm: Norm) -> bool:
    """Whether it is by design, or by a router's choice, that no batch need reach this norm."""
    path = norm.name.split(".")
    parents = (model.get_submodule(".".join(path[:end])) for end in range(len(path)))
    is_stock = any(comes_from(parent, library) for parent in parents for library in _LIBRARIES)
    return is_stock or "expert" in norm.name.lower()


def _account_for(model: nn.Module, idle: list[Norm]) -> None:
    """A norm that stays computes what it did. A DyT that was never fitted would not."""
    if missing := [norm.name for norm in idle if not _may_be_idle(model, norm)]:
        raise ValueError(
            f"no batch reaches {', '.join(missing)} with 2 tokens that are not padding; pass a "
            f"list with batches that do, or leave the norms as they are with keep={missing}"
        )
    if idle:
        names = ", ".join(norm.name for norm in idle)
        _log.warning("These norms stay, as the batches do not reach them: %s", names)
