"""Checks that a calibrated model is no worse than the plain swap, and picks the better one."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

from dyt.analysis.batches import Batch, few_examples, looking, run_watched, watching
from dyt.analysis.made_up_inputs import argument_names
from dyt.analysis.outputs import Output, divergence, read_output
from dyt.analysis.variations import variations
from dyt.post_training.fitting import Layers, substituting

# A fit with less than this share of the plain swap's error is taken without trying another.
_CLEARLY_BETTER = 0.5
# The first fit is the better start for distillation, so the second has to win by this much.
_MARGIN = 0.9
_FIRST_LOOK = 2
_WORST = 1e30


def best_of(
    model: nn.Module, batches: list[Batch], fit: Layers, refit: Callable[[], Layers], swap: Layers
) -> Layers:
    """`refit` gives another fit, and is called only if the first is in doubt."""
    try:
        ours, plain = _errors(model, batches[:_FIRST_LOOK], [fit, swap])
    except _NothingToCompare:
        return fit
    if (ours / plain)[:, 0].max() <= _CLEARLY_BETTER:
        return fit
    other = fit
    with contextlib.suppress(ValueError):  # It may overflow where the first did not.
        other = refit()
    ours, others, plain = _errors(model, batches, [fit, other, swap])
    shares, others = ours / plain, others / plain
    if others.mean() < _MARGIN * shares.mean() or (_loses(shares) and not _loses(others)):
        fit, shares = other, others
    return swap if _loses(shares) else fit


def _loses(shares: Tensor) -> bool:
    """By every measure: a classifier that always says "maybe" diverges little, and is useless."""
    return bool((shares > 1).all(dim=1).any())


class _NothingToCompare(Exception):
    pass


def _errors(model: nn.Module, batches: list[Batch], candidates: list[Layers]) -> Tensor:
    """For each candidate, each measure's mean: over the batches, and over variations as well."""
    rows: list[Tensor] = []
    for batch in [*batches, *_unlike(model, batches[0])]:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                wanted = output_with(model, batch, {})
        except Exception:  # A variation is a guess, and a model need not return a tensor.
            if len(rows) < len(batches):
                raise _NothingToCompare from None
            continue
        rows.append(
            torch.stack([measures(output_with(model, batch, c), wanted) for c in candidates])
        )
    errors = torch.stack(rows).double().nan_to_num(_WORST, _WORST).clamp(min=1e-12)
    return torch.stack([errors[: len(batches)].mean(dim=0), errors.mean(dim=0)], dim=1)


def _unlike(model: nn.Module, batch: Batch) -> list[Batch]:
    """Of another batch size, of another length, and padded."""
    example = few_examples(batch, torch.arange(2))
    return [inputs for _, inputs in variations(example, argument_names(model.forward))]


def output_with(model: nn.Module, batch: Batch, layers: Layers) -> Output:
    with looking(model), watching(layers, replace=substituting(layers)):
        return read_output(run_watched(model, batch), model, batch)


def measures(ours: Output, wanted: Output) -> Tensor:
    """Two errors, of which the first is the one that `dyt convert` reports."""
    if ours.values.shape != wanted.values.shape:
        return torch.full([2], torch.inf)
    found, right = ours.values[wanted.real], wanted.values[wanted.real]
    if wanted.kind == "logits":
        disagreement = (found.softmax(dim=-1) - right.softmax(dim=-1)).abs().sum(dim=-1) / 2
        return torch.stack([divergence(found, right).mean(), disagreement.mean()]).cpu()
    error = (found - right).square().sum() / right.square().sum()
    if wanted.kind == "values":
        return error.expand(2).cpu()
    cosine = torch.cosine_similarity(ours.pooled("mean"), wanted.pooled("mean"))
    return torch.stack([1 - cosine.mean(), error]).cpu()
