"""The work of `dyt eval`: choose the examples, run both models, and judge."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from dyt.common.errors import UserError
from dyt.common.progress import say, stage
from dyt.data.example import DataOptions, Example
from dyt.hub import loaded_model
from dyt.hub.checkpoint import Checkpoint
from dyt.hub.opening import UserData
from dyt.hub.origin import Origin
from dyt.tasks.dataset import shuffled
from dyt.tasks.encoding import Encoded
from dyt.tasks.evaluation import Evaluation, Scoring
from dyt.tasks.task import Task
from dyt.tasks.verdict import Verdict, judge
from dyt.trained.pipeline.pretrained import DTYPES
from dyt.trained.precision import running_in

_COPIES_IN_MEMORY = 2.4
_WORST_SHOWN = 5


class Scores(NamedTuple):
    evaluation: Evaluation
    verdict: Verdict
    dtype: str
    labelled: list[str]  # each example with a label, in the order of the evaluation


def score_folder(
    folder: str,
    original: str | None,
    data: DataOptions,
    label: str | None,
    most: int,
    device: str | None,
) -> Scores:
    origin = Origin(folder, original)
    task = origin.open_original(data, device, copies=_COPIES_IN_MEMORY).task
    inputs = UserData(task, data, "test", label)
    found, dataset = inputs.found, inputs.dataset
    if is_known := bool(origin.runs_on(inputs)):
        say("The model was fitted on this data, so only its held-out examples are scored.")

    batches: Iterator[Encoded]
    if found and label:
        examples = [each for each in found.examples if not is_known or dataset.is_held_out(each)]
        if not examples:
            raise UserError("the model was fitted on a part of every example; pass other data")
        batches = task.labelled_batches(shuffled(_with_labels(task, examples))[:most])
    else:
        batches = dataset.never_fitted(most) if is_known else dataset.everything(most)

    model, dtype = loaded_model.load_converted(folder, task.model.device), _dtype_of(origin)
    scoring = Scoring(task, has_labels=bool(label) and not task.decodes_labels)
    with running_in(model, getattr(torch, dtype)):
        with stage("Scoring") as update:
            for batch in batches:
                scoring.add(model, batch)
                update(len(scoring.quality.examples) / min(most, found.count if found else most))
        if not (seen := scoring.quality.examples):
            raise UserError("the data is too short to score; pass more")
        doubt = origin.leakage_caveat(inputs)
        verdict = judge(model, scoring.quality, is_builtin=found is None, doubt=doubt)
    labels: list[Any] = [each.label for each in seen if each.label is not None]
    evaluation = scoring.result(labels)
    size = len(seen) // evaluation.examples  # An embedding model is scored on pairs.
    names = [" | ".join(map(str, seen[i : i + size])) for i in range(0, len(seen), size)]
    verdict = replace(verdict, samples=scoring.quality.worst_samples(_WORST_SHOWN))
    return Scores(evaluation, verdict, dtype, names if labels else [])


def _with_labels(task: Task, examples: list[Example]) -> list[Example]:
    """A wrong label is found now, and not after every example has run."""
    given = [each for each in examples if each.label is not None]
    labels = task.mapped_labels([each.label for each in given])
    kept = [replace(x, label=y) for x, y in zip(given, labels, strict=True) if y is not None]
    if not kept:
        raise UserError("no example has a label; check --label")
    if len(kept) < len(examples):
        say(f"Skipped {len(examples) - len(kept):,} examples whose label is missing or hidden.")
    return kept


def _dtype_of(origin: Origin) -> str:
    """That which it was converted for, or else that of its weights."""
    dtype = origin.record.get("dtype") or Checkpoint(origin.folder).config().get("dtype")
    return dtype if dtype in DTYPES else "float32"
