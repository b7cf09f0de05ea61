"""dyt.distill: trains a converted model to do what its original does."""

from __future__ import annotations

import contextlib
import itertools
import math
import numbers
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dyt.common.dtypes import HALF_DTYPES
from dyt.common.modes import evaluating, ignoring_default_device, overriding
from dyt.common.tensors import Model
from dyt.edits.carried import layouts_in
from dyt.edits.carrier_guard import allowing_backward
from dyt.edits.evened import even_streams_in
from dyt.model.batches import Batch, check_model
from dyt.tasks.choosing import task_for
from dyt.tasks.task import Task
from dyt.trained.distilling.best_weights import BestWeights
from dyt.trained.distilling.epochs import validation_and_stream
from dyt.trained.distilling.objective import Loss, Objective, paired_layers, penalising
from dyt.trained.distilling.optimizer import Optimizer, lookup_tables, offset_rows

# The learning rate is this share of the layers' first error, within these bounds: a student that
# is further off gains from longer steps.
_RATE_PER_ERROR, _MIN_RATE, _MAX_RATE = 0.01, 3e-3, 8e-3
# A rotated stream was refitted, and longer steps lose more of that than they gain.
_ROTATED_RATE = 1e-3
_DEFAULT_STEPS = 200
_WARMUP_STEPS = 5
_DECAY_SHARE = 0.8
# After these, an encoder is held back by the noise of its steps, so they shrink as a square root.
_FULL_RATE_STEPS = 200
_MAX_BAD_STEPS = 20
# The model is validated after each of these parts of a run, once it has made this many steps.
_PARTS, _FIRST_VALIDATION = 4, 50


@dataclass(frozen=True)
class Step:
    """Where a run stands."""

    steps: int = 0
    seconds: float = 0.0  # spent in steps
    done: float = 0.0  # from 0 to 1
    loss: float = math.nan  # of the last batch


@ignoring_default_device()
def distill(
    student: Model,
    teacher: nn.Module,
    batches: Iterable[Batch],
    *,
    minutes: float | None = None,
    steps: int | None = None,
    learning_rate: float | None = None,
    loss: Loss | None = None,
    progress: Callable[[Step], None] | None = None,
) -> Model:
    """Trains `student` in place to match `teacher`, and returns it. It needs no labels.

    Each DyT learns the output of the teacher's norm of the same name, and the model its teacher's
    output. Both run in eval mode, where they are. Embeddings, and parameters that do not require
    gradients, stay as they are. After `method="carrier"`, only what each layer adds to the carried
    scale is trained, and on the output alone. The student ends with the weights that did best on
    the validation batches, which may be those that it came with.

    Args:
        student: A copy of the teacher, after `dyt.calibrate`.
        teacher: The original. It is not changed.
        batches: Dicts of keyword arguments for both models, gone through again as often as needed.
            One in eight, and 8 at most, is set aside for validation; with fewer, all are used.
            Of an iterator, the first GiB is kept. A loader that shuffles gives the validation
            examples again in its next epoch.
        minutes: How long to train.
        steps: How many batches to train on. With both, the run ends at the first; with neither,
            after 200 steps.
        learning_rate: The largest step, as a share of each tensor's root mean square. By default
            from 0.003 to 0.008, by how far off the student starts.
        loss: Takes the student's output and the teacher's, in place of the built-in comparison of
            outputs: the divergence of logits, the cosine of embeddings, or the error of values.
        progress: Called after each step, with `steps`, `seconds`, `done` (0 to 1) and `loss`.

    Returns:
        The student.

    Raises:
        ValueError: The student has no DyT, or shares parameters with the teacher.
        FloatingPointError: The gradients are NaN or infinite, batch after batch.

    Examples:
        >>> import copy, torch, dyt
        >>> teacher = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        >>> batches = [{"src": torch.randn(4, 8, 16)} for _ in range(8)]
        >>> student = dyt.calibrate(copy.deepcopy(teacher), batches)
        >>> dyt.distill(student, teacher, batches, steps=5) is student
        True
    """
    if minutes is None and steps is None:
        steps = _DEFAULT_STEPS
    validation, stream = validation_and_stream(batches)
    first = next(stream)
    distiller = Distiller(
        student,
        teacher,
        first,
        validation=validation,
        minutes=minutes,
        steps=steps,
        learning_rate=learning_rate,
        loss=loss,
    )
    with distiller:
        for step in distiller.run(itertools.chain([first], stream)):
            if progress is not None:
                progress(step)
    return student


class Distiller:
    """A run that can be saved between steps and taken up again. Use it as a context manager.

    On leaving, the student gets the best weights seen, which may be those that it came with. They
    are judged by the output's error on `validation`, or without that on `example`.

    To take a run up again, start from the same student and the same batches, call `load` with what
    `state` gave, and set `position`.
    """

    def __init__(
        self,
        student: nn.Module,
        teacher: nn.Module,
        example: Batch,
        *,
        validation: Sequence[Batch] = (),
        minutes: float | None = None,
        steps: int | None = None,
        learning_rate: float | None = None,
        loss: Loss | None = None,
        task: Task | None = None,
        earlier_steps: int = 0,
        holds_down_outliers: bool = False,
    ) -> None:
        _check_models(student, teacher)
        _check_number("minutes", minutes, numbers.Real)
        _check_number("steps", steps, numbers.Integral)
        _check_number("learning_rate", learning_rate, numbers.Real)
        self._student, self._teacher, self._given_rate = student, teacher, learning_rate
        self._seconds = math.inf if minutes is None else 60 * minutes
        self._steps = math.inf if steps is None else steps
        self._example, self._validation = example, validation or [example]
        task = task or task_for(teacher)
        self._objective = Objective(student, task, loss)
        self._earlier_steps, self._holds_down_outliers = earlier_steps, holds_down_outliers
        self.position = Step()
        self.was_validated = False  # after the last step

    def __enter__(self) -> Distiller:
        dtypes = {parameter: parameter.dtype for parameter in self._student.parameters()}
        with contextlib.ExitStack() as stack:
            stack.enter_context(evaluating(self._student, self._teacher))
            stack.enter_context(_trainable(self._student))
            for model in (self._student, self._teacher):
                stack.enter_context(_plain_attention(model))
            self._rate = self._choose_rate() if self._given_rate is None else self._given_rate
            self._optimizer = Optimizer(self._student, self._teacher)
            trained = {p: dtype for p, dtype in dtypes.items() if p.requires_grad}
            self._best = BestWeights(trained, self._validate)
            stack.callback(self._best.restore)
            self._restore = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._restore:
            if self.position.steps > self._best.steps:
                self._best.consider(self.position.steps)

    @property
    def best_steps(self) -> int:
        """How many steps the best weights were trained for: 0 if no step has helped."""
        return self._best.steps

    def state(self) -> dict[str, Tensor]:
        """A checkpoint of the weights, the optimizer and the best weights. Call inside `with`."""
        return self._optimizer.state() | self._best.state()

    def load(self, state: dict[str, Tensor]) -> None:
        self._optimizer.load(self._best.load(state))

    @torch.no_grad()
    def _validate(self) -> Tensor:
        with self._objective.products():
            errors = [self._penalised(self._objective.exact_error, b) for b in self._validation]
        return torch.tensor(list(map(float, errors)))

    @torch.no_grad()
    def _choose_rate(self) -> float:
        error = self._objective.errors(self._example)[1].nan_to_num()
        if any(stream.rotation for stream in even_streams_in(self._student)):
            return _ROTATED_RATE
        return float((_RATE_PER_ERROR * error).clamp(_MIN_RATE, _MAX_RATE))

    def _penalised(self, error: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
        if not self._holds_down_outliers:
            return error(batch)
        with penalising(self._student) as penalty:
            return error(batch) + penalty()

    def _rate_at(self, last: Step) -> float:
        share = min((last.steps + 1) / _WARMUP_STEPS, 1, (1 - last.done) / _DECAY_SHARE)
        if self._objective.leans_on_layers:
            share /= math.sqrt(max((self._earlier_steps + last.steps) / _FULL_RATE_STEPS, 1))
        return self._rate * share

    def run(self, batches: Iterator[Batch]) -> Iterator[Step]:
        """Yields after each step. Time spent validating, or in the caller, is not counted."""
        bad_steps = 0
        while self.position.done < 1 and self._seconds > 0 and self._steps > 0:
            started, last = time.monotonic(), self.position
            if (batch := next(batches, None)) is None:
                return
            with torch.enable_grad(), self._objective.products():
                loss = self._penalised(self._objective.loss, batch)
                loss.backward()
                bad_steps = 0 if self._optimizer.step(self._rate_at(last)) else bad_steps + 1
            if bad_steps >= min(_MAX_BAD_STEPS, self._steps):
                raise FloatingPointError(
                    f"the gradients were NaN or infinite for {bad_steps} batches in a row, and "
                    "none was applied; check the data, and calibrate the student first"
                )
            steps, seconds = last.steps + 1, last.seconds + time.monotonic() - started
            done = min(max(steps / self._steps, seconds / self._seconds), 1)
            self.position = Step(steps, seconds, done, float(loss.detach()))
            ends_a_part = int(_PARTS * last.done) < int(_PARTS * done) < _PARTS
            self.was_validated = ends_a_part and steps >= _FIRST_VALIDATION
            if self.was_validated:
                self._best.consider(steps)
            yield self.position


def _check_models(student: nn.Module, teacher: nn.Module) -> None:
    check_model(student, "student")
    check_model(teacher, "teacher")
    if not set(student.parameters()).isdisjoint(teacher.parameters()):
        raise ValueError(
            "student and teacher share parameters; dyt.calibrate works in place, so give it "
            "copy.deepcopy(teacher)"
        )
    if not paired_layers(student, teacher):
        raise ValueError(
            "the student has no DyT in the place of a module of the teacher; call dyt.calibrate "
            "on it first, and pass the student before the teacher"
        )


def _check_number(name: str, value: float | None, kind: type) -> None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, kind)):
        wanted = "an integer" if kind is numbers.Integral else "a number"
        raise TypeError(f"{name} must be {wanted}, but is {value!r}")
    if value is not None and not 0 <= value < math.inf:
        raise ValueError(f"{name} must be finite and not negative, but is {value}")


@contextlib.contextmanager
def _trainable(model: nn.Module) -> Iterator[None]:
    """The model in float32 at least, as small steps vanish in 16 bits, and its tables frozen."""
    frozen = lookup_tables(model)
    frozen |= {each.rotation.weight for each in even_streams_in(model) if each.rotation}
    if layouts_in(model):
        trained = {row.parameters["weight"] for row in offset_rows(model)}
        frozen = {parameter for parameter in model.parameters() if parameter not in trained}
    before = {p: (p.requires_grad, p.grad) for p in model.parameters()}
    halves = {t: t.dtype for t in (*before, *model.buffers()) if t.dtype in HALF_DTYPES}
    try:
        for parameter in before:
            parameter.grad = None
            if parameter in frozen:
                parameter.requires_grad_(False)
        for tensor in halves:
            tensor.data = tensor.data.float()
        with allowing_backward(model):
            yield
    finally:
        for tensor, dtype in halves.items():
            tensor.data = tensor.data.to(dtype)
        for parameter, (requires_grad, grad) in before.items():
            parameter.requires_grad_(requires_grad).grad = grad


@contextlib.contextmanager
def _plain_attention(model: nn.Module) -> Iterator[None]:
    """On a CPU, the backward pass of fused attention is several times slower in bfloat16."""
    choose = getattr(model, "set_attn_implementation", None)
    fused = getattr(getattr(model, "config", None), "_attn_implementation", None) == "sdpa"
    with contextlib.ExitStack() as restore:
        if all(parameter.is_cpu for parameter in model.parameters()):
            if choose is not None and fused:
                choose("eager")
                restore.callback(choose, "sdpa")
            of_timm = (m for m in model.modules() if vars(m).get("fused_attn") is True)
            restore.enter_context(overriding("fused_attn", dict.fromkeys(of_timm, False)))
        yield
