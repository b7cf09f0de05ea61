"""Gathers the evidence for the core's verdict on a converted model, and says what to do next."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from dyt.data.example import Example
from dyt.tasks.encoding import Encoded
from dyt.tasks.quality import Quality, Reference
from dyt.tasks.task import Sample, Task

_BEST_FIRST = ("close", "fair", "undecided", "poor")
_WORST_SHOWN = 3
_PROMPT_SHOWN = 40


@dataclass(frozen=True)
class Verdict:
    name: str  # close, fair, poor or undecided
    reason: str  # It can follow "because", and has nothing of the user's.
    wanted_data: str = ""  # what would settle an undecided one
    # For each kind of input of the stress tests, its worst example's value. None for an overflow.
    stress: dict[str, float | None] = field(default_factory=dict)
    stress_measure: str | None = None
    samples: list[Sample] = field(default_factory=list)  # These quote the user's examples.

    def after(self, earlier: Verdict | None) -> Verdict:
        """That of two steps in a row, such as converting and then rounding: the worse one."""
        is_worse = earlier and _BEST_FIRST.index(earlier.name) > _BEST_FIRST.index(self.name)
        return replace(earlier, samples=self.samples) if earlier and is_worse else self

    def as_json(self) -> dict[str, Any]:
        return {"verdict": self.name, "reason": self.reason, "stress": self.stress or None}


def judge(
    model: nn.Module,
    quality: Quality,
    *,
    is_builtin: bool,
    doubt: str | None = None,
    fit_batch: Callable[[Encoded], Encoded] = lambda batch: batch,
) -> Verdict:
    """`quality` is the model's on held-out examples, and `doubt` a reason not to trust those.

    `fit_batch` makes a batch of the stress tests into one that the model takes.
    """
    task, tests, stress, measure = quality.task, [], {}, None
    for (name, is_ordinary), cases in itertools.groupby(
        task.stress_cases(quality.examples[0]), lambda case: (case.name, case.is_ordinary)
    ):
        batches = (fit_batch(case.batch) for case in cases)
        comparison = Reference(task, batches, writes=False).compare(model).comparison
        tests.append((name, comparison, is_ordinary))
        measure, stress[name] = comparison.runaway

    if type(task) is Task:
        doubt = f"dyt has no measure for what a {type(task.model).__name__} is used for"
    elif is_builtin and not task.suits_builtin_text:
        doubt = f"built-in text does not exercise the model's task, which is {task.name}"
    uses = [_use(task, example) for example in quality.examples]
    subsets = [(use, [float(use == each) for each in uses]) for use in dict.fromkeys(uses)]
    name, reason = quality.comparison.judge(doubt, tests, subsets if len(subsets) > 1 else [])
    wanted = task.wanted_data if name == "undecided" and type(task) is not Task else ""
    samples = quality.worst_samples(_WORST_SHOWN)
    return Verdict(name, reason, wanted, stress, measure, samples)


def _use(task: Task, example: Example) -> str:
    if example.is_chat:
        return "the chat template"
    if not example.prompt:
        return "no prompt" if any(task.processing.prompts) else "plain text"
    return f"the prompt {example.prompt[:_PROMPT_SHOWN]!r}"
