"""What replacing each norm costs, and the fewest norms to keep for a given quality."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from dyt.analysis.batches import Batch, Call, looking, run_watched, watching
from dyt.analysis.norms import Norm
from dyt.analysis.padding import Padding
from dyt.post_training.fitting import Fit, follow
from dyt.post_training.select_best import substituted
from dyt.tasks.encoding import Encoded
from dyt.tasks.quality import Quality, Reference
from dyt.tasks.task import Task


def each_alone(
    task: Task, norms: Sequence[Norm], fitted: Sequence[Batch], scored: Sequence[Batch]
) -> Iterator[tuple[str, Quality]]:
    """Each norm's name, and the model's quality if only that norm is replaced."""
    model = task.model
    by_module = {norm.module: norm for norm in norms}
    fits, padding = {norm.module: Fit(norm, "tanh") for norm in norms}, Padding(model, by_module)
    for batch in fitted:
        real = follow(model, batch, by_module, padding).real

        def see(call: Call, x: Tensor, real: dict[Call, Tensor | None] = real) -> None:
            fits[call[0]].add(x, x, real.get(call))

        with looking(model), watching(fits, see):
            run_watched(model, batch)

    reference = Reference(task, map(Encoded, scored), writes=False, remembers_all=True)
    for module, fit in fits.items():
        if fit.tokens > 1:
            context = substituted({module: fit.layer()})
            yield by_module[module].name, reference.compare(model, context=context)


def fewest_to_keep(
    costliest_first: list[str], is_enough: Callable[[list[str]], bool]
) -> list[str] | None:
    """The shortest start of the list that was seen to be enough. One norm at least must go.

    Each try is a whole calibration, so this bisects, on the view that keeping more does no harm.
    """
    counts = range(len(costliest_first))
    count = bisect.bisect_left(counts, True, key=lambda count: is_enough(costliest_first[:count]))
    return costliest_first[:count] if count < len(costliest_first) else None
