"""What replacing each norm costs, and the fewest norms to keep for a given quality."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from dyt.analysis.batches import Batch, Call, looking, run_watched, watching
from dyt.analysis.norms import Norm
from dyt.analysis.padding import Padding
from dyt.post_training.fitting import Fit, follow, substituting
from dyt.post_training.quality import Embed, closeness, distance, output_of


def each_alone(
    model: nn.Module,
    norms: Sequence[Norm],
    fitted: Sequence[Batch],
    scored: Sequence[Batch],
    embed: Embed | None = None,
) -> Iterator[tuple[str, str, float]]:
    """Each norm's name, the measure of closeness, and its mean if only that norm is replaced."""
    by_module = {norm.module: norm for norm in norms}
    fits, padding = {norm.module: Fit(norm, "tanh") for norm in norms}, Padding(model, by_module)
    for batch in fitted:
        real = follow(model, batch, by_module, padding).real

        def see(call: Call, x: Tensor, real: dict[Call, Tensor | None] = real) -> None:
            fits[call[0]].add(x, x, real.get(call))

        with looking(model), watching(fits, see):
            run_watched(model, batch)

    with looking(model):
        originals = [output_of(model, batch, embed) for batch in scored]
    for module, fit in fits.items():
        if fit.tokens > 1:
            layer, values = {module: fit.layer()}, []
            for batch, theirs in zip(scored, originals, strict=True):
                with looking(model), watching(layer, replace=substituting(layer)):
                    ours = output_of(model, batch, embed)
                measure, each = next(iter(closeness(ours, theirs).items()))
                values += each.tolist()
            yield by_module[module].name, measure, sum(values) / len(values)


def fewest_to_keep(
    costliest_first: list[str], measure: str, wanted: float, mean_with: Callable[[list[str]], Any]
) -> list[str] | None:
    """The shortest start of the list that was seen to reach `wanted`. One norm at least must go.

    Each try is a whole calibration, so this bisects, on the view that keeping more does no harm.
    """

    def is_enough(count: int) -> bool:
        return distance(measure, mean_with(costliest_first[:count])) <= distance(measure, wanted)

    count = bisect.bisect_left(range(len(costliest_first)), True, key=is_enough)
    return costliest_first[:count] if count < len(costliest_first) else None
