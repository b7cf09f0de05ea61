"""dyt.evaluate: a converted model beside its original, in the task's own measure."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from dyt.analysis.batches import Batch, check_model, checked, looking
from dyt.common.tables import Table
from dyt.post_training import measures
from dyt.post_training.measures import Figures, Scored
from dyt.post_training.quality import HIGHER_IS_BETTER, Embed, closeness, output_of
from dyt.post_training.tasks import Task, has_decoder

_WORST_SHOWN = 5
_SIDES = ("original", "converted", "difference")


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
        if self.examples < measures.MIN_EXAMPLES:
            note = f"Most intervals need {measures.MIN_EXAMPLES} examples; rely on none of this."
        return str(Table([f"{self.examples:,} examples", *_SIDES], rows, [note]))


def _with_interval(figures: Figures, side: str) -> str:
    value, interval = figures[side], figures[f"{side}_interval"]
    if value is None:
        return "undefined"
    form = ("+" if side == "difference" else "") + (".3f" if abs(value) < 1000 else ".2e")
    is_exact = interval is None or interval[0] == interval[1]
    return f"{value:{form}}" + ("" if is_exact else " ({:{f}} to {:{f}})".format(*interval, f=form))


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

    Both run in eval mode, and are left as they were. The task's measure follows from the labels:

    - "accuracy": a classifier, with each example's class as a number or a name. Also a tagger,
      where each batch has `labels` for its tokens.
    - "spearman": a model that gives one score; or an embedding model, where every two examples in
      a row are a pair with one label, which is compared with their cosine.
    - "perplexity": a language model, unlabelled; or an encoder-decoder whose batches have `labels`.
    - "word_error_rate": transcripts, with `processor`. Case and punctuation do not count.

    Closeness needs no labels, and is always given: "cosine" for hidden states, "divergence" (KL, in
    nats) and "agreement" of the top choice for logits, and otherwise "relative_error".

    Args:
        model: The converted model.
        original: The model that it was made from.
        batches: Dicts of keyword arguments for both models, which neither was fitted on.
        labels: One an example, in the order of the batches, or a tensor for each batch. By
            default each batch's own `labels`, if it has any.
        embed: Makes the embeddings from a model's output and its batch. By default they are the
            output's `sentence_embedding`, or else the mean over tokens.
        processor: For transcripts: the processor or tokenizer that decodes the model's tokens.

    Returns:
        A dict that prints as a table. Each measure has `original`, `converted` and `difference`,
        and for each an interval, such as `difference_interval`. Intervals come from a paired
        bootstrap, which needs 10 examples; an accuracy has Wilson's. What is undefined is None.
        The attribute `examples` is their number, and `worst` lists those that lost most: each with
        its `index`, its `label`, and what the `original` and the `converted` model gave.

    Raises:
        ImportError: The extra `eval` is not installed.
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
    measures.library("scipy.stats")  # before the long work
    task = Task((original, model), None if labels is None else _flat(labels), processor)
    near: dict[str, list[float]] = defaultdict(list)
    with looking(model), looking(original):
        for batch in checked(batches):
            # An encoder-decoder makes its decoder's input from the labels.
            inputs = {k: v for k, v in batch.items() if k != "labels" or has_decoder(original)}
            theirs, ours = (output_of(m, inputs, embed) for m in (original, model))
            if ours.values.shape != theirs.values.shape:
                raise ValueError(
                    f"the model gives {tuple(ours.values.shape)}, and the original "
                    f"{tuple(theirs.values.shape)}; pass the model that it was converted from"
                )
            task.add(batch, (theirs, ours))
            for name, values in closeness(ours, theirs).items():
                near[name] += values.tolist()

    scored = [_closeness(name, values) for name, values in near.items()]
    main = task.score() or scored[0]
    result = Evaluation({each.name: each.figures for each in (main, *scored)})
    result.examples = len(main.harm)
    ties = scored[0].harm if len(scored[0].harm) == result.examples else main.harm
    harms = [
        [math.inf if math.isnan(h) else h for h in both]
        for both in zip(main.harm, ties, strict=True)
    ]
    result.worst = [
        {
            "index": i,
            "label": task.labels[i] if task.labels else None,
            "original": main.original[i],
            "converted": main.converted[i],
        }
        for i in sorted(range(len(harms)), key=harms.__getitem__, reverse=True)[:_WORST_SHOWN]
    ]
    return result


def _closeness(name: str, values: list[float]) -> Scored:
    perfect = [float(name in HIGHER_IS_BETTER)] * len(values)
    harm = [abs(value - perfect[0]) for value in values]
    return Scored(name, measures.ratio(perfect, values), perfect, values, harm)


def _flat(labels: Any) -> list[Any]:
    if isinstance(labels, Tensor) or hasattr(labels, "tolist"):
        labels = labels.tolist()
    if isinstance(labels, str) or not isinstance(labels, Iterable):
        return [labels]
    return [label for part in labels for label in _flat(part)]
