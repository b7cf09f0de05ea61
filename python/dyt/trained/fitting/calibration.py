"""dyt.calibrate: replaces each norm of a trained model with the DyT that fits it."""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import nn

from dyt._core.converter import (
    BATCHES_FOR_ROUGH_CURVES,
    Unsuitable,
    beats,
    is_in_doubt,
    prefers_carrier,
    prefers_second,
    tokens_wanted,
)
from dyt.common.modes import ignoring_default_device
from dyt.common.tensors import Model, tensors_in
from dyt.edits.replacement import make_dyt, refuse_if_distributed
from dyt.hub.updating import replace_norms
from dyt.model.batches import Batch, check_model
from dyt.model.norms import Norm
from dyt.model.outputs import NoTensor
from dyt.model.selection import Selection
from dyt.model.snapshot import Snapshot
from dyt.ops.checks import checked_squash
from dyt.tasks.choosing import task_for
from dyt.tasks.task import Task
from dyt.trained.fitting.coverage import check_unreached, reached_norms
from dyt.trained.fitting.fit_batches import MAX_BATCHES, all_of, draw
from dyt.trained.fitting.front_end import FrontEnd, Memory
from dyt.trained.fitting.select_best import (
    MOST_HELD_OUT,
    Judge,
    Layers,
    batches_to_judge_carrier,
    hold_out,
    with_variations,
)
from dyt.trained.precision import check_dtype, narrowest

Method = Literal["auto", "carrier", "curve"]
Progress = Callable[[int, int], None]

_log = logging.getLogger("dyt")

_FITTED_BATCHES = 32
# With fewer values than this in its batches, a fit is worth repeating on the held-out ones too.
_LITTLE_DATA = 2**17
# It is tried if the first curves are in doubt.
_OTHER_FIT: dict[str, Any] = {"uses_streams": False, "shrinks": True}
_PLAIN_ALPHA = 0.5
_NO_CARRIER = (
    'method="carrier" cannot convert this model, which is unchanged: {}. '
    'method="curve" takes any model'
)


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

    It goes through the blocks in order, and refits the linear layers beside each norm by least
    squares, so that the model stays on the original's course. It takes no gradient step.

    "carrier" loses little. The layers that write to the residual stream also write each token's
    scale into it, which sets the DyT's slope. The result is for inference, in any floating-point
    type: it is left in eval mode, and raises an error if it is trained or its blocks are edited.
    `dyt.restore_norms` makes it an ordinary model again.

    "curve" takes any model, and gives an ordinary one, which can be trained. That is a start for
    `dyt.distill`. Should the plain swap (alpha 0.5, with the norm's weight and bias) come closer in
    the task's measures, you get that, and the logger "dyt" says so.

    Each DyT gets a weight and a bias, and so does each linear layer that is refitted. They are new
    parameters, so make any optimizer afterwards.

    Args:
        model: Any module.
        batches: Dicts of keyword arguments for the model, in any order. The fit wants up to 48
            tokens for each channel of the stream. It takes a sample of up to 128 batches, and of
            those as many as keep it to 1 GB: 22,000 tokens at width 768. The sample is drawn from
            all batches, or from the first 2,048 if `batches` has no length. Padding is left out
            where a batch has a mask. One batch in eight, and 4 at most, is held out to choose by;
            a lone batch is divided.
        method: "carrier", "curve", or "auto". That takes curves for a post-norm model. For any
            other it takes the carrier, unless that is not close on held-out batches and curves are
            closer. The logger "dyt" says at level INFO why it did not take the carrier, and warns
            if it had no batch to judge it by. Beside a carrier, norms off the stream get curves.
        dtype: The type to tune a carried scale for, and to judge it in. Without it, the result
            suits float32, float16 and bfloat16 alike. The model is not cast.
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
    squash = checked_squash(squash)
    check_dtype(dtype)
    if method not in get_args(Method):
        raise ValueError(f"method must be one of {get_args(Method)}, but is {method!r}")
    if method == "carrier" and squash != "tanh":
        raise ValueError(f'method="carrier" needs squash="tanh", but squash is {squash!r}')
    refuse_if_distributed(model)
    first, sample = draw(batches, MAX_BATCHES + MOST_HELD_OUT)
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
        memory: Memory | None = None,
    ) -> None:
        """`memory` keeps the results of the first fit's regressions, for a run that resumes."""
        self._task, self._model, self._batches = task, model, batches
        self._dtype, self._squash, self._memory = dtype, squash, memory
        self._progress: Progress = progress or (lambda *_: None)
        self._fitted = list(batches.fitted)
        spare = itertools.chain(batches.held_out, batches.others)
        self._norms, kept = reached_norms(model, batches.first, self._fitted, spare, keep)
        self._front_end = FrontEnd(model, batches.first, self._norms.values(), kept)
        # With nothing held out, a result can still be checked against the plain swap.
        self._judged = batches.held_out or batches.fitted

    def run(
        self, method: Method | Literal["even"], *, may_swap: bool = True, may_refit: bool = True
    ) -> None:
        """With `may_swap`, curves that lose to the plain swap give way to it.

        Without `may_refit`, curves change no linear layer. "even" gives curves for integer
        hardware, and always refits a pre-norm stream.
        """
        self._may_refit = may_refit
        self._original = Snapshot(self._model)
        try:
            if method == "carrier":
                self._carry_or_raise()
            elif method == "even":
                options = {"uses_streams": True, "evens_channels": True, "refits": may_refit}
                self._curves(self._fitted, is_main=True, **options)
            elif method == "auto" and self._squash == "tanh":
                self._choose_method(may_swap)
            else:
                self._best_curves(may_swap)
            replaced = set(self._norms).difference(self._model.modules())
            check_unreached(self._model, [n for m, n in self._norms.items() if m not in replaced])
        except BaseException:
            self._original.restore()
            raise

    def _fit(self, batches: list[Batch], *, is_main: bool = False, **options: Any) -> None:
        """Converts the original, in the place of any earlier result."""
        self._original.restore()
        if is_main:
            total, memory, self._memory = len(self._norms), self._memory, None
            options |= {"progress": lambda done: self._progress(done, total), "memory": memory}
        if not self._front_end.convert(batches, squash=self._squash, **options):
            raise ValueError(
                "no norm saw 2 tokens that are not padding; pass batches that reach them"
            )

    def _carry(self) -> tuple[Judge, list[float]]:
        try:
            judge = Judge(
                self._task, self._model, batches_to_judge_carrier(self._judged), self._dtype
            )
        except NoTensor:
            raise Unsuitable("its output holds no tensor by which to check the result") from None
        narrow = narrowest(self._model, self._dtype)
        dtype = narrow if self._dtype or narrow == torch.bfloat16 else None
        self._fit(self._fitted, is_main=True, carries=True, dtype=dtype)
        return judge, judge.distances()

    def _carry_or_raise(self) -> None:
        try:
            _check_carrier(self._front_end, "carrier")
            judge, ours = self._carry()
            if max(ours) > 1:
                with self._as_original():
                    plain = sum(judge.distances(_plain_swap(self._norms, self._squash)))
                if not sum(ours) < plain:
                    raise Unsuitable(
                        f"its held-out error is {sum(ours):.3g}, and the plain swap's {plain:.3g}"
                    )
        except Unsuitable as reason:
            raise ValueError(_NO_CARRIER.format(reason)) from None

    def _choose_method(self, may_swap: bool) -> None:
        try:
            _check_carrier(self._front_end, "auto")
            if not self._batches.held_out:
                _log.warning(
                    "The carrier was not tried, as no example can be held out to compare it with "
                    'curves. Pass two batches or more, or method="carrier".'
                )
                raise Unsuitable("no example can be held out")
            judge, ours = self._carry()
        except Unsuitable as reason:
            _log.info(_NO_CARRIER.format(reason))
            self._best_curves(may_swap)
            return
        carried = Snapshot(self._model)

        def curves() -> float:
            self._best_curves(may_swap)
            return sum(judge.distances())

        if prefers_carrier(ours, lambda: self._rough_distance(judge), curves):
            self._original.restore()
            carried.restore()
        else:
            _log.info("the carrier's held-out error is %.3g, and the curves' is less", sum(ours))

    @contextlib.contextmanager
    def _as_original(self) -> Iterator[None]:
        result = Snapshot(self._model)
        self._original.restore()
        try:
            yield
        finally:
            self._original.restore()
            result.restore()

    def _rough_distance(self, judge: Judge) -> float:
        with self._as_original(), contextlib.suppress(ValueError):  # They may reach no norm.
            self._fit(self._fitted[:BATCHES_FOR_ROUGH_CURVES], uses_streams=False)
            if math.isfinite(distance := sum(judge.distances())):
                return distance
        return 0

    def _curves(self, batches: list[Batch], **options: Any) -> None:
        try:
            self._fit(batches, **({"uses_streams": self._may_refit} | options))
        except Unsuitable as reason:
            _log.info("The linear layers were not refitted: %s", reason)
            self._fit(batches, **(options | {"uses_streams": False}))

    def _best_curves(self, may_swap: bool) -> None:
        self._original.restore()
        fitted, is_other = self._fitted, False
        # Curves alone need far fewer tokens.
        if not (self._may_refit and self._front_end.streams(carries=False)):
            fitted = fitted[:_FITTED_BATCHES] + self._fitted[len(self._batches.fitted) :]
        try:
            batches = list(with_variations(self._task.model, self._judged))
            judge = Judge(self._task, self._model, batches, None)
        except NoTensor:
            self._curves(fitted + self._batches.held_out, is_main=True)
            return
        self._curves(fitted, is_main=True)
        ours, staying = judge.distances(), set(self._model.modules())
        swap = _plain_swap({m: n for m, n in self._norms.items() if m not in staying}, self._squash)
        with self._as_original():
            plain = judge.distances(swap)
        if is_in_doubt(ours, plain):
            first = Snapshot(self._model)
            with contextlib.suppress(ValueError):  # It may overflow where the first did not.
                self._fit(fitted, **_OTHER_FIT)
                is_other = prefers_second(ours, second := judge.distances(), plain)
            if is_other:
                ours = second
            else:
                self._original.restore()
                first.restore()
        if may_swap and beats(plain, ours):
            _log.warning("No fit came closer than the plain swap, so the model has that.")
            self._original.restore()
            names = {self._norms[m].name: layer.train(m.training) for m, layer in swap.items()}
            replace_norms(self._model, names)
        elif self._batches.may_fit_all and self._batches.held_out and _is_little(fitted):
            self._curves(fitted + self._batches.held_out, **(_OTHER_FIT if is_other else {}))


def _is_little(batches: list[Batch]) -> bool:
    """Counts a token id as many values, since the model makes it so."""
    tensors = tensors_in([dict(batch) for batch in batches])
    return sum(x.numel() * (1 if x.is_floating_point() else 16) for x in tensors) < _LITTLE_DATA


def _check_carrier(front_end: FrontEnd, method: str) -> None:
    if any(stream.is_post_norm for stream in front_end.streams(carries=True)) and method == "auto":
        raise Unsuitable('"auto" leaves a post-norm model ordinary, so that it can be trained')


class FitPreview(NamedTuple):
    carries: bool
    is_pre_norm: bool  # whether any of its streams is
    tokens: int  # that the fit wants
    examples: int  # the most that it holds, if they are as large as the one that was traced


def preview_fit(
    model: nn.Module, batch: Batch, norms: list[Norm], replaced: list[Norm], method: str
) -> FitPreview:
    """What a trace shows of `method`. Raises ValueError if it is "carrier" and does not apply."""
    kept = [norm for norm in norms if norm.can_be_fitted and norm not in replaced]
    front_end, carries = FrontEnd(model, batch, replaced, kept), method != "curve"
    try:
        if carries:
            _check_carrier(front_end, method)
    except Unsuitable as reason:
        if method == "carrier":
            raise ValueError(_NO_CARRIER.format(reason)) from None
        carries = False
    streams = front_end.streams(carries)
    examples = front_end.most_batches_like(batch, streams) * len(tensors_in(dict(batch))[0])
    is_pre_norm = not all(stream.is_post_norm for stream in streams)
    return FitPreview(carries, is_pre_norm, tokens_wanted(streams, carries), examples)


def _plain_swap(norms: dict[nn.Module, Norm], squash: str) -> Layers:
    return {m: make_dyt(n, alpha=_PLAIN_ALPHA, squash=squash, bias=True) for m, n in norms.items()}
