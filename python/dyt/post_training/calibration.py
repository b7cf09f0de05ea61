"""dyt.calibrate: replaces each norm of a trained model with the DyT that fits it."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, TypeVar, get_args

import torch
from torch import Tensor, nn

from dyt.analysis.batches import Batch, Call, check_model, looking, run_watched, sent_to, watching
from dyt.analysis.made_up_inputs import comes_from
from dyt.analysis.norms import Norm, find_norms
from dyt.analysis.padding import Padding
from dyt.analysis.selection import Selection, select
from dyt.analysis.snapshot import Snapshot
from dyt.hub.record import replace_norms
from dyt.ops.checks import check_squash
from dyt.post_training import curves
from dyt.post_training.carrier import trial
from dyt.post_training.carrier.conversion import carry, plan
from dyt.post_training.carrier.data import MAX_BATCHES
from dyt.post_training.carrier.streams import Unsuitable, refuse
from dyt.post_training.feedback import steadied
from dyt.post_training.fitting import Fit, Layers, LeastSquaresFit, fit_layers, follow
from dyt.post_training.precision import check_dtype, narrowest
from dyt.post_training.promise import best_of
from dyt.post_training.sample import all_of, draw
from dyt.surgery.replacement import make_dyt, refuse_if_distributed

Model = TypeVar("Model", bound=nn.Module)
Method = Literal["auto", "carrier", "curve"]
Progress = Callable[[int, int], None]

# "auto" first fits curves on this many batches. A carrier with less than this share of their error
# is taken without the whole fit, which costs as much as the carrier.
_FIRST_LOOK, _CLEARLY_BETTER = 2, 0.25

_log = logging.getLogger("dyt")

_FITTED_BATCHES, _CHECKED_BATCHES = 32, 8
_PLAIN_ALPHA = 0.5
_LIBRARIES = ("transformers", "timm", "diffusers")


def calibrate(
    model: Model,
    batches: Iterable[Batch],
    *,
    method: Method = "auto",
    dtype: torch.dtype | None = None,
    keep: Selection = None,
    squash: str = "tanh",
    progress: Progress | None = None,
) -> Model:
    """Replaces each norm of a trained model with a DyT that is fitted to it, in place.

    There are two methods, and neither takes a gradient step.

    "carrier" is for pre-norm models, such as GPT-2, LLaMA and ViT, and loses little. The layers
    that write to the residual stream also write each token's scale into it, which sets the DyT's
    slope. The result is for inference: it is left in eval mode, and raises an error if it is
    trained, edited or cast below `dtype`. `dyt.restore_norms` makes it an ordinary model again.

    "curve" takes any model, and changes only the norms. Each DyT is fitted from what it receives in
    the converted model to what its norm gave in the original. That is a start for `dyt.distill`,
    and seldom a finished model. Should the plain swap (alpha 0.5, with the norm's weight and bias)
    come closer, you get that.

    Each DyT gets a weight and a bias, also where its norm had none.

    Args:
        model: Any module.
        batches: Dicts of keyword arguments for the model, in any order. "curve" fits on a sample
            of 32, and "carrier" on up to 128 or about 100,000 tokens (more below width 768). It is
            drawn from all of them, or from the first 2,048 if `batches` has no length. Padding is
            left out where a batch has a mask. The sample is in memory at once. "curve" needs a few
            thousand tokens, and "carrier" about 24 for each channel of the stream.
        method: "carrier", "curve", or "auto" for the one that comes closer on held-out batches.
            Beside a carrier, "auto" gives curves to query/key norms. The logger "dyt" says at
            level INFO why it did not take the carrier.
        dtype: The narrowest type that the result has to run in, if that is narrower than the
            model's own. The carrier trades accuracy for it. The model is not cast.
        keep: Norms to leave as they are: names, patterns such as "*.ln_f", roles or a function.
            Beside a carrier, each also puts the carried scale right again.
        squash: As for `dyt.DyT`. The carrier needs "tanh".
        progress: Called as the work goes on, with the number of norms fitted and the number in all.

    Returns:
        The model. After an error it is as it was.

    Raises:
        TypeError: `batches` does not give dicts.
        ValueError: `method` is "carrier" and does not apply, for which the message names the
            operation. Or there is nothing to convert, or no batch reaches a norm that is not kept.
            Such a norm stays, and is logged, if it is in an expert or in a model of transformers,
            timm or diffusers, which often have parts that a task does not use.

    Examples:
        >>> import torch, dyt
        >>> model = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        >>> model = dyt.calibrate(model, [{"src": torch.randn(4, 8, 16)}])
        >>> type(model.norm1).__name__
        'DyT'
    """
    check_model(model)
    check_squash(squash)
    check_dtype(dtype)
    if method not in get_args(Method):
        raise ValueError(f"method must be one of {get_args(Method)}, but is {method!r}")
    if method == "carrier" and squash != "tanh":
        raise ValueError(f'method="carrier" needs squash="tanh", but squash is {squash!r}')
    refuse_if_distributed(model)
    may_carry, count = method != "curve" and squash == "tanh", _FITTED_BATCHES + _CHECKED_BATCHES
    first, sample = draw(batches, MAX_BATCHES + trial.HELD_OUT if may_carry else count)
    used, checked = sample[:_FITTED_BATCHES], sample[:count][-_CHECKED_BATCHES:]
    norms, kept = _survey(model, first, used, batches, keep)
    report, total, data = progress or (lambda *_: None), len(norms), trial.split(sample)
    fit_curves = functools.partial(_fit_curves, model, squash=squash)

    if method == "carrier":
        streams = plan(model, first, [*norms.values()], kept)
        data = data or trial.Split(sample, sample)
        judge = trial.Judge(model, data.held_out, dtype)
        theirs = judge.error(_plain_swap(norms, squash))
        with _undone_on_error(model):
            carry(model, streams, data.fitted, narrowest(model, dtype), lambda n: report(n, total))
            if not (ours := judge.error({})) < theirs:
                refuse(f"its held-out error is {ours:.3g}, and the plain swap's {theirs:.3g}")
        return model

    carried = None
    try:
        if may_carry and data:
            streams = plan(model, first, _on_streams(norms.values()), kept)
            judge = trial.Judge(model, data.held_out, dtype)
            rough = _rough_error(judge, lambda: fit_curves(norms, used[:_FIRST_LOOK], []))
            with _undone_on_error(model) as original:
                narrow = narrowest(model, dtype)
                carry(model, streams, data.fitted, narrow, lambda n: report(n, total))
                if rest := {m: norm for m, norm in norms.items() if norm.role == "query_key"}:
                    _install(model, rest, fit_curves(rest, used, checked))
                    report(total, total)
                if (ours := judge.error({})) < _CLEARLY_BETTER * rough:
                    return model
            carried = Snapshot(model)
            original.restore()
    except Unsuitable as reason:
        _log.info("%s", reason)
    layers = fit_curves(norms, used, checked, progress=report)
    if carried:
        if ours < (theirs := judge.error(layers)):
            carried.restore()
            return model
        _log.info("the carrier's held-out error is %.3g, and the curves' %.3g", ours, theirs)
    _install(model, norms, layers)
    return model


def carrier_obstacle(model: nn.Module, batch: Batch, keep: Selection, method: str) -> str | None:
    """Why `method` will not give this model a carried scale, if a trace can tell."""
    norms, kept = _survey(model, batch, [], [], keep)
    chosen = [*norms.values()]
    try:
        plan(model, batch, chosen if method == "carrier" else _on_streams(chosen), kept)
    except Unsuitable as reason:
        return str(reason)
    return None


def _on_streams(norms: Iterable[Norm]) -> list[Norm]:
    return [norm for norm in norms if norm.role != "query_key"]


def _rough_error(judge: trial.Judge, fit: Callable[[], Layers]) -> float:
    try:
        error = judge.error(fit())
    except ValueError:  # So few batches may not reach every norm.
        return 0
    return error if math.isfinite(error) else 0


@contextlib.contextmanager
def _undone_on_error(model: nn.Module) -> Iterator[Snapshot]:
    """For changes that write to none of the model's tensors."""
    snapshot = Snapshot(model)
    try:
        yield snapshot
    except BaseException:
        snapshot.restore()
        raise


def _install(model: nn.Module, norms: dict[nn.Module, Norm], layers: Layers) -> None:
    replace_norms(model, {norms[m].name: layer.train(m.training) for m, layer in layers.items()})


def _fit_curves(
    model: nn.Module,
    norms: dict[nn.Module, Norm],
    used: list[Batch],
    checked: list[Batch],
    *,
    squash: str,
    progress: Progress | None = None,
) -> Layers:
    """The DyTs of the method "curve", compared with others on `checked`. Changes nothing."""
    padding = Padding(model, norms)
    routes = [follow(model, batch, norms, padding) for batch in used]
    total = len({module for route in routes for module, _ in route.real})

    def fitted(kind: type[Fit], report: Progress | None = None) -> Layers:
        new_fit = functools.partial(kind, squash=squash)
        layers = fit_layers(model, routes, norms, new_fit, lambda n: report and report(n, total))
        return steadied(model, routes, norms, layers)

    layers = fitted(Fit, progress)
    if not layers:
        raise ValueError("no norm saw 2 tokens that are not padding; pass batches that reach them")
    _account_for(model, [norm for module, norm in norms.items() if module not in layers])
    if not checked:
        return layers
    swap = _plain_swap({module: norms[module] for module in layers}, squash)
    return best_of(model, checked, layers, lambda: layers | fitted(LeastSquaresFit), swap)


def _plain_swap(norms: dict[nn.Module, Norm], squash: str) -> Layers:
    return {m: make_dyt(n, alpha=_PLAIN_ALPHA, squash=squash, bias=True) for m, n in norms.items()}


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
) -> tuple[dict[nn.Module, Norm], list[Norm]]:
    """The norms to replace, each as a batch that reaches it shows it, and those that are kept.

    This may add to `used`.
    """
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
    chosen = {norm.module: norm for norm in _chosen(model, list(norms.values()), keep)}
    return chosen, [n for n in norms.values() if n.can_be_fitted and n.module not in chosen]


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
