"""dyt.evaluate: a converted model beside its original, in the task's own measure."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from dyt._core.measures import FEWEST_FOR_AN_INTERVAL, Kind
from dyt.common.modes import ignoring_default_device
from dyt.common.tables import Table
from dyt.model.batches import Batch, check_model, checked
from dyt.model.runner import inspecting
from dyt.tasks import labelled
from dyt.tasks.choosing import task_for
from dyt.tasks.encoding import Encoded, Processing
from dyt.tasks.generating import Generation
from dyt.tasks.label_mapping import class_numbers, scores
from dyt.tasks.labelled import Figures, Scored
from dyt.tasks.quality import Quality, as_deployed
from dyt.tasks.task import Answer, Task

Embed = Callable[[Any, Batch], Tensor]

_WORST_SHOWN = 5
_SIDES = ("original", "converted", "difference")
_LOSSES = ("loss", "original_loss", "loss_gap")  # Perplexity says the same.


class Evaluation(dict[str, Figures]):
    """The figures by measure, with the task's own first. It prints as a table."""

    examples: int
    worst: list[dict[str, Any]]

    def __str__(self) -> str:
        rows = [
            [name.replace("_", " "), *(_with_interval(figures, side) for side in _SIDES)]
            for name, figures in self.items()
        ]
        note = "In brackets, 95% intervals."
        if self.examples < FEWEST_FOR_AN_INTERVAL:
            note = f"Most intervals need {FEWEST_FOR_AN_INTERVAL} examples; rely on none of this."
        return str(Table([f"{self.examples:,} examples", *_SIDES], rows, [note]))


def _with_interval(figures: Figures, side: str) -> str:
    value, interval = figures[side], figures[f"{side}_interval"]
    if value is None:
        return "undefined"
    form = ("+" if side == "difference" else "") + (".3f" if abs(value) < 1000 else ".2e")
    is_exact = interval is None or interval[0] == interval[1]
    return f"{value:{form}}" + ("" if is_exact else " ({:{f}} to {:{f}})".format(*interval, f=form))


@ignoring_default_device()
def evaluate(
    model: nn.Module,
    original: nn.Module,
    batches: Iterable[Batch],
    labels: Iterable[Any] | None = None,
    *,
    embed: Embed | None = None,
    processor: Any = None,
) -> Evaluation:
    """Compares a converted model with its original on your data, with 95% confidence intervals.

    Both run in eval mode, each DyT on its kernel, and are left as they were. The task's measure
    follows from the labels:

    - "accuracy": a classifier, with each example's class as a number or a name. Also a tagger,
      where each batch has `labels` for its tokens.
    - "spearman": a model that gives one score; or an embedding model, where every two examples in
      a row are a pair with one label, which is compared with their cosine.
    - "perplexity": a language model, unlabelled; or an encoder-decoder whose batches have `labels`.
    - "word_error_rate": transcripts, with `processor`. Case and punctuation do not count.

    Closeness needs no labels, and is always given: "cosine" for hidden states, "divergence" (KL, in
    nats) and "agreement" of the top choice for logits, and otherwise "relative_error". Some tasks
    add their own: "kappa" for a classifier, "label_f1" if it gives several labels, "entity_f1" for
    a tagger, "span_f1" for a model that answers questions, "rank_correlation" for one score, and
    with `processor`, "text_agreement" of what the two models write.

    Args:
        model: The converted model.
        original: The model that it was made from.
        batches: Dicts of keyword arguments for both models, which neither was fitted on.
        labels: One an example, in the order of the batches, or a tensor for each batch. By
            default each batch's own `labels`, if it has any.
        embed: Makes the embeddings from a model's output and its batch. By default they are the
            output's `sentence_embedding`, the class token of a ViT and its kin, or else the mean
            over tokens.
        processor: For transcripts: the processor or tokenizer that decodes the model's tokens.

    Returns:
        A dict that prints as a table. Each measure has `original`, `converted` and `difference`,
        and for each an interval, such as `difference_interval`. With labels, intervals come from a
        paired bootstrap, which needs 10 examples; an accuracy has Wilson's.
        What is undefined is None.
        The attribute `examples` is their number, and `worst` lists those that lost most: each with
        its `index`, its `label`, and what the `original` and the `converted` model gave.

    Raises:
        TypeError: `batches` does not give dicts.
        ValueError: The labels do not fit the examples or the model's classes, or the two models'
            outputs differ in shape.

    Examples:
        >>> import copy, torch, dyt
        >>> original = torch.nn.Sequential(torch.nn.LayerNorm(16), torch.nn.Linear(16, 3))
        >>> x = torch.randn(64, 16)
        >>> model = dyt.calibrate(copy.deepcopy(original), [{"input": torch.randn(256, 16)}])
        >>> result = dyt.evaluate(model, original, [{"input": x}], original(x).argmax(dim=1))
        >>> result["accuracy"]["original"]
        1.0
    """
    check_model(model)
    check_model(original, "original")
    head = _OwnPooling(embed) if embed else None
    task = task_for(original, Processing(decoder=processor, head=head))
    scoring = Scoring(task, has_labels=labels is not None)
    given = [] if labels is None else _flat(labels)
    with inspecting(model), inspecting(original):
        for batch in checked(batches):
            own = None if labels is not None else batch.get("labels")
            given += scoring.add(model, Encoded(batch), own)
    if not scoring.has_labels or scoring.kind is Kind.TRANSCRIPT:
        return scoring.result(given)
    if scoring.kind in (Kind.EMBEDDING, Kind.SCORE):
        return scoring.result(scores(given), given)
    names = task.class_names if len(task.class_names) == scoring.classes else []
    numbers = class_numbers(given, names or [f"LABEL_{i}" for i in range(scoring.classes)])
    return scoring.result(numbers, given)


@dataclass(frozen=True)
class _OwnPooling:
    embed: Embed
    output_name = "embed"

    def __call__(self, output: Any, batch: Batch, _: int, /) -> Tensor:
        return self.embed(output, batch)


class Scoring:
    """Runs a converted model and its original on batches, and keeps what the measures need."""

    def __init__(self, task: Task, *, has_labels: bool) -> None:
        """`has_labels` is whether `result` will get one for each example."""
        self.quality, self.has_labels = Quality(task), has_labels
        self.kind, self.classes = Kind.VALUES, 0
        self._predictions: tuple[list[Any], list[Any]] = ([], [])
        self._token_hits: tuple[list[Any], list[Any]] = ([], [])

    def add(self, model: nn.Module, batch: Encoded, own_labels: Any = None) -> list[Any]:
        """Returns the batch's own labels, if they are one an example."""
        task = self.quality.task
        given = batch
        if "labels" in batch.inputs and not isinstance(task, Generation):  # which decodes them
            given = Encoded({k: x for k, x in batch.inputs.items() if k != "labels"})
        with as_deployed(model), as_deployed(task.model):
            answers = [task.answer(each, given) for each in (task.model, model)]
        theirs, ours = answers
        self.quality.add(batch, ours, theirs)
        self.kind, self.classes = theirs.kind, theirs.values.shape[-1]

        if _is_by_token(own_labels, theirs):
            for hits, answer in zip(self._token_hits, answers, strict=True):
                hits += labelled.token_hits(answer, own_labels)
            return []
        self.has_labels |= own_labels is not None
        for predictions, answer in zip(self._predictions, answers, strict=True):
            predictions += labelled.predictions(answer) if self.has_labels else []
        return [] if own_labels is None else _flat(own_labels)

    def result(self, labels: list[Any], shown: list[Any] | None = None) -> Evaluation:
        """`labels` are numbers of classes, scores or transcripts. `shown` has them as given."""
        comparison = self.quality.comparison
        near = [labelled.closeness(comparison, m) for m in comparison.measures if m not in _LOSSES]
        by_example = next(each for each in near if comparison.values(each.name))
        own = self._own_measure(labels)
        result = Evaluation({each.name: each.figures for each in ([own] if own else []) + near})
        main = own or by_example
        result.examples = len(main.harm)

        order = comparison.worst_first()
        order = order if len(order) == result.examples else list(range(result.examples))
        order.sort(key=lambda i: -math.inf if math.isnan(main.harm[i]) else -main.harm[i])
        result.worst = [
            {
                "index": i,
                "label": (shown or labels)[i] if labels else None,
                "original": main.original[i],
                "converted": main.converted[i],
            }
            for i in order[:_WORST_SHOWN]
        ]
        return result

    def _own_measure(self, labels: list[Any]) -> Scored | None:
        if self.has_labels:
            count, is_pair = len(self._predictions[0]), self.kind is Kind.EMBEDDING
            if count != len(labels) * (2 if is_pair else 1):
                each = "two examples in a row, as the model embeds" if is_pair else "example"
                raise ValueError(
                    f"there are {len(labels)} labels for {count} examples; pass one for each {each}"
                )
            return labelled.against_labels(self.kind, *self._predictions, labels)
        if "loss" in self.quality.comparison.measures:
            return labelled.perplexity(self.quality.comparison)
        return labelled.token_accuracy(*self._token_hits) if self._token_hits[0] else None


def _is_by_token(labels: Any, answer: Answer) -> bool:
    return isinstance(labels, Tensor) and labels.shape == answer.scored.shape != (len(labels), 1)


def _flat(labels: Any) -> list[Any]:
    if isinstance(labels, Tensor) or hasattr(labels, "tolist"):
        labels = labels.tolist()
    if isinstance(labels, str) or not isinstance(labels, Iterable):
        return [labels]
    return [label for part in labels for label in _flat(part)]
