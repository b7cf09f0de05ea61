"""What replacing each norm costs, and the fewest norms to keep for a given quality."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator, Sequence

from dyt.analysis.batches import Batch
from dyt.analysis.norms import Norm
from dyt.post_training.converter.front_end import FrontEnd
from dyt.post_training.select_best import substituted
from dyt.tasks.encoding import Encoded
from dyt.tasks.quality import Quality, Reference
from dyt.tasks.task import Task


def each_alone(
    task: Task, norms: Sequence[Norm], fitted: Sequence[Batch], scored: Sequence[Batch]
) -> Iterator[tuple[str, Quality]]:
    """Each norm's name, and the model's quality if only that norm is replaced."""
    model = task.model
    layers = FrontEnd(model, fitted[0], norms, ()).curves_alone(fitted)
    reference = Reference(task, map(Encoded, scored), writes=False, remembers_all=True)
    for norm in norms:
        if layer := layers.get(norm.module):
            yield norm.name, reference.compare(model, context=substituted({norm.module: layer}))


def fewest_to_keep(
    costliest_first: list[str], is_enough: Callable[[list[str]], bool]
) -> list[str] | None:
    """The shortest start of the list that was seen to be enough. One norm at least must go.

    Each try is a whole calibration, so this bisects, on the view that keeping more does no harm.
    """
    counts = range(len(costliest_first))
    count = bisect.bisect_left(counts, True, key=lambda count: is_enough(costliest_first[:count]))
    return costliest_first[:count] if count < len(costliest_first) else None
