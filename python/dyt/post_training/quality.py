"""How close a converted model is to its original, example by example."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dyt.analysis.batches import Batch, run, sent_to
from dyt.analysis.outputs import Output, divergence, read_output
from dyt.common.modes import evaluating
from dyt.post_training.measures import MIN_EXAMPLES, library

Embed = Callable[[Any, Batch], Tensor]

HIGHER_IS_BETTER = ("cosine", "agreement")
# For each kind of output, the measure that decides, and where "close" and "fair" end.
LIMITS = {"cosine": (0.99, 0.95), "divergence": (0.1, 0.3), "relative_error": (0.05, 0.2)}
_WORST_SHOWN = 3
_CHARACTERS_SHOWN = 80
_KAPPA_MARGIN = 0.1


def compare(
    model: nn.Module,
    original: nn.Module,
    examples: Iterable[tuple[Batch, Sequence[str]]],
    *,
    embed: Embed | None = None,
    next_token: bool = False,
) -> dict[str, Any]:
    """Each measure's mean, its interval and its worst case, as JSON: None where not finite.

    `embed` makes one embedding an example from a model's output and its batch, in place of the
    mean over tokens. The result's "worst_examples" quotes the examples, so it must not be shared.
    """
    scores: dict[str, list[float]] = defaultdict(list)
    labels: list[str] = []
    choices: list[Tensor] = []
    with evaluating(model, original), torch.no_grad():
        for batch, names in examples:
            ours, theirs = (output_of(m, batch, embed) for m in (model, original))
            measures = closeness(ours, theirs)
            if theirs.kind == "logits":
                tops = [output.values.argmax(dim=-1)[theirs.real] for output in (ours, theirs)]
                choices.append(torch.stack(tops).cpu())
                if next_token:
                    loss, before = (_loss(o.values, batch["input_ids"]) for o in (ours, theirs))
                    measures |= {"loss": loss, "original_loss": before, "loss_gap": loss - before}
            for name, values in measures.items():
                scores[name] += values.tolist()
            labels += names

    main = next(iter(scores))
    worst = _worst_first(main, scores[main])[:_WORST_SHOWN]
    return {
        "examples": len(labels),
        "measure": main,
        "measures": {name: _summary(name, values) for name, values in scores.items()},
        "kappa": _kappa(torch.cat(choices, dim=1)) if choices else None,
        "worst_examples": [
            (_finite(scores[main][i]), labels[i][:_CHARACTERS_SHOWN]) for i in worst
        ],
    }


def output_of(model: nn.Module, batch: Batch, embed: Embed | None = None) -> Output:
    """Runs the model. A sentence's embedding counts as the hidden state of one token."""
    output = run(model, batch)
    if embed is not None:
        output = {"sentence_embedding": embed(output, sent_to(model, batch))}
    if isinstance(output, Mapping) and "sentence_embedding" in output:
        values = output["sentence_embedding"].float()[:, None]
        return Output("states", values, torch.ones_like(values[..., 0], dtype=torch.bool))
    return read_output(output, model, batch)


def closeness(ours: Output, theirs: Output) -> dict[str, Tensor]:
    """One value an example; the measure that decides comes first."""
    mean = theirs.mean_over_tokens
    if theirs.kind == "states":
        return {"cosine": torch.cosine_similarity(ours.pooled("mean"), theirs.pooled("mean"))}
    if theirs.kind == "values":
        error = mean((ours.values - theirs.values).square().sum(dim=-1))
        return {"relative_error": (error / mean(theirs.values.square().sum(dim=-1)).mean()).sqrt()}
    return {
        "divergence": mean(divergence(ours.values, theirs.values)),
        "agreement": mean((ours.values.argmax(dim=-1) == theirs.values.argmax(dim=-1)).float()),
    }


def _kappa(choices: Tensor) -> float:
    """Cohen's kappa of two rows of classes: 1 if they are equal, and 0 if one is constant."""
    classes = int(choices.max()) + 1
    ours, theirs = (row.bincount(minlength=classes).double() / len(row) for row in choices)
    chance, agreement = float(ours @ theirs), float((choices[0] == choices[1]).double().mean())
    return (agreement - chance) / (1 - chance) if chance < 1 else 0.0


def _loss(logits: Tensor, ids: Tensor) -> Tensor:
    targets = ids[:, 1:, None].to(logits.device)
    return -logits[:, :-1].log_softmax(dim=-1).gather(-1, targets).mean(dim=(1, 2))


def _worst_first(name: str, values: list[float]) -> list[int]:
    sign = 1 if name in HIGHER_IS_BETTER else -1
    return sorted(
        range(len(values)),
        key=lambda i: sign * values[i] if math.isfinite(values[i]) else -math.inf,
    )


def _summary(name: str, values: list[float]) -> dict[str, Any]:
    order = _worst_first(name, values)
    return {
        "mean": _finite(sum(values) / len(values)),
        "interval": _interval(name, values),
        "median": _finite(values[order[len(order) // 2]]),
        "worst": _finite(values[order[0]]),
    }


def _interval(name: str, values: list[float]) -> list[float] | None:
    """Student's 95% interval of the mean, which unlike a bootstrap widens on few examples."""
    if len(values) < 2 or not all(map(math.isfinite, values)):
        return None
    mean, error = statistics.fmean(values), statistics.stdev(values) / math.sqrt(len(values))
    margin = error * float(library("scipy.special").stdtrit(len(values) - 1, 0.975))
    least = -1 if name == "cosine" else -math.inf if name == "loss_gap" else 0
    most = 1 if name in HIGHER_IS_BETTER else math.inf
    return [max(mean - margin, least), min(mean + margin, most)]


def distance(measure: str, value: float | None) -> float:
    """How far a value of the measure is from the original: 0 at best."""
    if value is None or not math.isfinite(value):
        return math.inf
    return 1 - value if measure in HIGHER_IS_BETTER else value


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def best(stages: dict[str, dict[str, Any]]) -> str:
    """The name of the result of `compare` that is nearest to the original; of equals, the first."""
    measure = next(iter(stages.values()))["measure"]

    def gap(stage: str) -> float:
        return distance(measure, stages[stage]["measures"][measure]["mean"])

    names = [name for name in stages if gap(name) < math.inf] or list(stages)
    if measure == "divergence" and min(map(gap, names)) > LIMITS[measure][0]:
        # Among models that are far off, one that always gives the same answer may diverge least.
        limit = max(stages[name]["kappa"] for name in names) - _KAPPA_MARGIN
        names = [name for name in names if stages[name]["kappa"] >= limit]
    return min(names, key=gap)


def verdict(quality: dict[str, Any]) -> str:
    """One of close, fair, poor and undecided. Praise must hold for the whole interval.

    A good mean is not close if one example is far off. A few examples can show only failure.
    """
    name = quality["measure"]
    figures = quality["measures"][name]
    close, fair, mean, worst = (
        distance(name, value) for value in (*LIMITS[name], figures["mean"], figures["worst"])
    )
    ends = [distance(name, end) for end in figures["interval"] or ()] or [0, math.inf]
    at_best, at_worst = sorted(ends)
    if worst == math.inf or at_best > fair:
        return "poor"
    if quality["examples"] < MIN_EXAMPLES:
        return "undecided"
    if at_worst <= fair:
        return "close" if at_worst <= close and worst <= 2 * fair else "fair"
    return "poor" if mean > fair else "undecided"
