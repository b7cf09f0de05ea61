"""dyt.calibrate: replaces each norm of a trained model with the DyT that fits it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, TypeVar, get_args

import torch
from torch import Tensor, nn

from dyt.analysis.batches import Batch, Call, check_model, looking, run_watched, sent_to, watching
from dyt.analysis.made_up_inputs import comes_from
from dyt.analysis.norms import Norm, find_norms
from dyt.analysis.outputs import NoTensor
from dyt.analysis.padding import Padding
from dyt.analysis.selection import Selection, select
from dyt.analysis.snapshot import Snapshot
from dyt.common.modes import ignoring_default_device
from dyt.hub.record import replace_norms
from dyt.ops.checks import check_squash
from dyt.post_training import curves
from dyt.post_training.carrier.conversion import carry, plan
from dyt.post_training.carrier.data import MAX_BATCHES
from dyt.post_training.carrier.streams import Stream, Unsuitable, refuse
from dyt.post_training.feedback import steadied
from dyt.post_training.fitting import Fit, Layers, LeastSquaresFit, fit_layers, follow
from dyt.post_training.precision import check_dtype, narrowest
from dyt.post_training.sample import all_of, draw
from dyt.post_training.select_best import (
    MOST_HELD_OUT,
    Judge,
    best_curves,
    hold_out,
    with_variations,
)
from dyt.surgery.replacement import make_dyt, refuse_if_distributed
from dyt.tasks.choosing import task_for
from dyt.tasks.task import Task

Model = TypeVar("Model", bound=nn.Module)
Method = Literal["auto", "carrier", "curve"]
Progress = Callable[[int, int], None]

# "auto" first fits curves on this many batches. A carrier with less than this share of their
# distance is taken without the whole fit, which costs as much as the carrier.
_FIRST_LOOK, _CLEARLY_BETTER = 2, 0.25

_log = logging.getLogger("dyt")

_FITTED_BATCHES = 32
_PLAIN_ALPHA = 0.5
_LIBRARIES = ("transformers", "timm", "diffusers")


@ignoring_default_device()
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
    come closer in the task's measures, you get that, and the logger "dyt" says so.

    Each DyT gets a weight and a bias, also where its norm had none.

    Args:
        model: Any module.
        batches: Dicts of keyword arguments for the model, in any order. "curve" fits on a sample
            of 32, and "carrier" on up to 128 or about 100,000 tokens (more below width 768). It is
            drawn from all of them, or from the first 2,048 if `batches` has no length. Padding is
            left out where a batch has a mask. The sample is in memory at once. "curve" needs a few
            thousand tokens, and "carrier" about 24 for each channel of the stream. One batch in
            eight, and 4 at most, is held out to choose by; a lone batch is divided. Curves that are
            chosen on fewer than 32 batches are then fitted on all of them.
        method: "carrier", "curve", or "auto" for the one that comes closer on held-out batches.
            Beside a carrier, "auto" gives curves to query/key norms. The logger "dyt" says at
            level INFO why it did not take the carrier, and warns if it had no batch to judge it by.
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
    most = MAX_BATCHES if method != "curve" and squash == "tanh" else _FITTED_BATCHES
    first, sample = draw(batches, most + MOST_HELD_OUT)
    fitted, held_out = hold_out(sample)
    others = () if isinstance(batches, Iterator) else all_of(batches)
    data = Batches(first, fitted, held_out, others, may_fit_all=True)
    Calibration(task_for(model), model, data, dtype, keep, squash, progress).run(method)
    return model


@dataclass(frozen=True)
class Batches:
    first: Batch  # on which the model is traced
    fitted: list[Batch]
    held_out: list[Batch]  # by which to choose; empty if none can be spared
    others: Iterable[Batch] = ()  # in which to look for a norm that no fitted batch reaches
    may_fit_all: bool = False  # whether curves, once chosen, may use the held-out batches too


class Calibration:
    """The work of `calibrate`, on `model` in place. That is the task's model, or a copy of it."""

    def __init__(
        self,
        task: Task,
        model: nn.Module,
        batches: Batches,
        dtype: torch.dtype | None = None,
        keep: Selection = None,
        squash: str = "tanh",
        progress: Progress | None = None,
    ) -> None:
        self._task, self._model, self._batches = task, model, batches
        self._dtype, self._squash = dtype, squash
        self._progress: Progress = progress or (lambda *_: None)
        self._for_curves = batches.fitted[:_FITTED_BATCHES]
        spare = itertools.chain(batches.fitted[_FITTED_BATCHES:], batches.held_out, batches.others)
        self._norms, self._kept = _survey(model, batches.first, self._for_curves, spare, keep)
        # With nothing held out, a result can still be checked against the plain swap.
        self._judged = batches.held_out or batches.fitted

    def run(self, method: Method, *, may_swap: bool = True) -> None:
        """With `may_swap`, curves that lose to the plain swap give way to it."""
        if method == "carrier":
            self._carry_or_raise()
            return
        carried = None
        try:
            if method == "auto" and self._squash == "tanh":
                judge, ours, carried = self._try_carrier()
                if carried is None:
                    return
        except Unsuitable as reason:
            _log.info("%s", reason)
        layers, kind = self._best_curves(may_swap)
        if carried:
            if ours < (theirs := judge.distance(layers)):
                carried.restore()
                return
            _log.info("the carrier's held-out error is %.3g, and the curves' %.3g", ours, theirs)
        unused = self._batches.held_out if self._batches.may_fit_all else []
        if kind and unused and len(self._for_curves) < _FITTED_BATCHES:
            layers = layers | self._curves(self._norms, self._for_curves + unused)(kind, None)
        _install(self._model, self._norms, layers)

    def _carrier_judge(self) -> Judge:
        try:
            return Judge(self._task, self._model, self._judged, self._dtype)
        except NoTensor:
            refuse("its output holds no tensor by which to check the result")

    def _carry(self, streams: list[Stream]) -> None:
        narrow, total = narrowest(self._model, self._dtype), len(self._norms)
        carry(
            self._model, streams, self._batches.fitted, narrow, lambda n: self._progress(n, total)
        )

    def _carry_or_raise(self) -> None:
        streams = plan(self._model, self._batches.first, [*self._norms.values()], self._kept)
        judge = self._carrier_judge()
        theirs = judge.distance(_plain_swap(self._norms, self._squash))
        with _undone_on_error(self._model):
            self._carry(streams)
            if not (ours := judge.distance({})) < theirs:
                refuse(f"its held-out error is {ours:.3g}, and the plain swap's {theirs:.3g}")

    def _try_carrier(self) -> tuple[Judge, float, Snapshot | None]:
        """A carrier that clearly beats curves stays. Any other is undone, and given back."""
        model, norms = self._model, self._norms
        streams = plan(model, self._batches.first, _on_streams(norms.values()), self._kept)
        if not self._batches.held_out:
            _log.warning(
                "The carrier was not tried, as no example can be held out to compare it with "
                'curves. Pass two batches or more, or method="carrier".'
            )
            refuse("no example can be held out")
        judge = self._carrier_judge()
        rough = self._rough_distance(judge)
        with _undone_on_error(model) as original:
            self._carry(streams)
            if rest := {m: norm for m, norm in norms.items() if norm.role == "query_key"}:
                _install(model, rest, self._curves(rest, self._for_curves)(Fit, None))
                self._progress(len(norms), len(norms))
            if (ours := judge.distance({})) < _CLEARLY_BETTER * rough:
                return judge, ours, None
        carried = Snapshot(model)
        original.restore()
        return judge, ours, carried

    def _rough_distance(self, judge: Judge) -> float:
        try:
            layers = self._curves(self._norms, self._for_curves[:_FIRST_LOOK])(Fit, None)
        except ValueError:  # So few batches may not reach every norm.
            return 0
        distance = judge.distance(layers)
        return distance if math.isfinite(distance) else 0

    def _curves(
        self, norms: dict[nn.Module, Norm], batches: list[Batch]
    ) -> Callable[[type[Fit], Progress | None], Layers]:
        """What gives the DyTs of the method "curve", by one kind of fit. It changes nothing."""
        model, padding = self._model, Padding(self._model, norms)
        routes = [follow(model, batch, norms, padding) for batch in batches]
        reached = {module for route in routes for module, _ in route.real}

        def fitted(kind: type[Fit], report: Progress | None) -> Layers:
            new_fit, total = functools.partial(kind, squash=self._squash), len(reached)
            layers = fit_layers(
                model, routes, norms, new_fit, lambda n: report and report(n, total)
            )
            if not layers:
                raise ValueError(
                    "no norm saw 2 tokens that are not padding; pass batches that reach them"
                )
            return steadied(model, routes, norms, layers)

        return fitted

    def _best_curves(self, may_swap: bool) -> tuple[Layers, type[Fit] | None]:
        """The layers, and the kind of fit that gave them: None for the plain swap."""
        fitted = self._curves(self._norms, self._for_curves)
        layers = fitted(Fit, self._progress)
        swap = _plain_swap({module: self._norms[module] for module in layers}, self._squash)
        try:
            batches = list(with_variations(self._task.model, self._judged))
            judge = Judge(self._task, self._model, batches, None)
        except NoTensor:
            return layers, Fit
        best = best_curves(
            judge, layers, lambda: layers | fitted(LeastSquaresFit, None), swap, may_swap=may_swap
        )
        if best is swap:
            _log.warning("No fit came closer than the plain swap, so the model has that.")
            return swap, None
        return best, Fit if best is layers else LeastSquaresFit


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
    _account_for(model, [norm for module, norm in norms.items() if module not in layers])
    replace_norms(model, {norms[m].name: layer.train(m.training) for m, layer in layers.items()})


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
    model: nn.Module, first: Batch, used: list[Batch], spare: Iterable[Batch], keep: Selection
) -> tuple[dict[nn.Module, Norm], list[Norm]]:
    """The norms to replace, each as a batch that reaches it shows it, and those that are kept.

    If `used` leaves a norm out, those of `spare` that reach it are added to it.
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
    if used and is_missing():
        for batch in spare:  # A rare branch may have slipped through the sample.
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
