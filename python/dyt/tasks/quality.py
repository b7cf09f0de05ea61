"""The one comparison of a converted model's outputs with its original's. The core measures."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from dyt._core.measures import Comparison
from dyt.common.modes import isolated_eval
from dyt.common.torch_internals import on_the_kernel
from dyt.data.example import Example
from dyt.tasks.encoding import Encoded
from dyt.tasks.task import Answer, Sample, Task

Context = Callable[[], contextlib.AbstractContextManager[object]]

_MOST_REMEMBERED = 2**26  # values of the original's answers
# After this many examples, a model that is this many times as far off as another cannot win.
_ENOUGH_TO_GIVE_UP, _HOPELESS = 4, 50
# Chinese and Japanese have no spaces, so there a character is a word.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")


class OtherShape(ValueError):
    pass


class Quality:
    """How close a model is, on the examples that were added."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.examples: list[Example] = []
        self._samples: list[Sample] = []
        self._comparison: Comparison | None = None

    @property
    def comparison(self) -> Comparison:
        assert self._comparison is not None
        return self._comparison

    def add(self, batch: Encoded, ours: Answer, theirs: Answer) -> None:
        if ours.values.shape != theirs.values.shape:
            raise OtherShape(
                f"the model gives {tuple(ours.values.shape)}, and the original "
                f"{tuple(theirs.values.shape)}; pass the model that it was converted from"
            )
        self._comparison = self._comparison or Comparison(theirs.kind, self.task.class_names)
        before, targets = self.comparison.examples, self.task.targets(batch.inputs)
        if targets is not None:
            targets = _on_host(targets.long()) if targets.shape == theirs.scored.shape else None
        converted, original, scored = map(_on_host, (ours.values, theirs.values, theirs.scored))
        self.comparison.add(converted, original, scored, targets)
        for texts in zip(ours.texts or (), theirs.texts or (), strict=False):
            self.comparison.add_text(*map(word_numbers, texts))
        for row, example in enumerate(batch.examples):
            numbers = zip((ours, theirs), self.comparison.answers(before + row), strict=True)
            said, wanted = (self.task.in_words(batch, row, *each) for each in numbers)
            self._samples.append(Sample(str(example), wanted, said))
        self.examples += batch.examples

    @property
    def measure(self) -> str:
        """The task's own."""
        return self.comparison.measures[0]

    @property
    def distance(self) -> float:
        """From the original, in all the measures that decide. For choosing among conversions."""
        return self.comparison.total_distance

    def as_json(self) -> dict[str, Any]:
        """It has nothing of the examples. What is not finite is None."""
        measures = {name: self.comparison.summary(name) for name in self.comparison.measures}
        return {
            "examples": self.comparison.examples,
            "measure": self.measure,
            "measures": measures,
            "kappa": self.comparison.mean("kappa") if "agreement" in measures else None,
        }

    def worst_samples(self, count: int) -> list[Sample]:
        """They quote the user's examples, so they must not be saved."""
        samples, values = [], self.comparison.values(self.measure)
        for index in self.comparison.worst_first()[:count]:
            sample = self._samples[index]
            if not (sample.original or sample.converted):
                sample = sample._replace(input=f"{values[index]:.3f}  {sample.input}")
            samples.append(sample)
        return samples


def _on_host(x: Tensor) -> Tensor:
    return x.detach().cpu().contiguous()


def word_numbers(text: str) -> list[int]:
    """Equal words get equal numbers. Case and punctuation do not count."""
    return list(map(hash, _WORD.findall(re.sub(r"['\u2019]", "", text.casefold()))))


@contextlib.contextmanager
def as_deployed(model: nn.Module) -> Iterator[None]:
    """Eval mode, no gradients, and each DyT on its kernel."""
    with isolated_eval(model), on_the_kernel():
        yield


def _is_hopeless(quality: Quality, all_of_them: list[Quality]) -> bool:
    if len(quality.examples) < _ENOUGH_TO_GIVE_UP:
        return False
    others = (each.distance for each in all_of_them if each is not quality)
    return quality.distance > _HOPELESS * max(min(others, default=math.inf), 1)


class Reference:
    """The original's answers to some batches, with which any number of models are compared.

    With `writes`, a task that generates text has both models do so. With `remembers_all`, the
    original runs now and never again, so it may be changed in place.
    """

    def __init__(
        self,
        task: Task,
        batches: Iterable[Encoded],
        *,
        writes: bool = True,
        remembers_all: bool = False,
    ) -> None:
        self.task, self.batches, self._writes = task, list(batches), writes
        self._answers: dict[int, Answer] = {}
        self._room = torch.inf if remembers_all else _MOST_REMEMBERED
        for number in range(len(self.batches) if remembers_all else 0):
            self._original(number)

    def _original(self, number: int) -> Answer:
        if (answer := self._answers.get(number)) is None:
            with as_deployed(self.task.model):
                batch = self.batches[number]
                answer = self.task.answer(self.task.model, batch, writes=self._writes)
            if answer.values.numel() <= self._room:
                self._room -= answer.values.numel()
                self._answers[number] = replace(answer, values=answer.values.to("cpu", copy=True))
        return answer

    def compare(
        self,
        model: nn.Module,
        *,
        context: Context = contextlib.nullcontext,
        progress: Callable[[float], None] = lambda _: None,
    ) -> Quality:
        """`context` is entered for each of the model's batches."""
        return self.compare_all({model: context}, progress)[0]

    def compare_all(
        self, models: Mapping[nn.Module, Context], progress: Callable[[float], None]
    ) -> list[Quality]:
        """The original runs once for all, even where its answers are too large to remember.

        A model that is hopelessly behind another is measured on only the first few examples.
        """
        qualities = [Quality(self.task) for _ in models]
        for number, batch in enumerate(self.batches):
            theirs = self._original(number)
            for quality, (model, context) in zip(qualities, models.items(), strict=True):
                if _is_hopeless(quality, qualities):
                    continue
                with context(), as_deployed(model):
                    ours = self.task.answer(model, batch, writes=self._writes)
                quality.add(batch, ours, theirs)
            progress((number + 1) / len(self.batches))
        return qualities
