"""What replacing each norm costs, and the fewest norms to keep for a given quality."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dyt._core.measures import TITLES, distance
from dyt.common.errors import UserError
from dyt.common.progress import stage
from dyt.data.example import DataOptions
from dyt.hub.checkpoint import source_named
from dyt.hub.opening import UserData, calibration_batches, open_model
from dyt.model.batches import Batch, sent_to
from dyt.model.norms import Norm, find_norms
from dyt.tasks.encoding import Encoded
from dyt.tasks.quality import Quality, Reference
from dyt.tasks.task import Task
from dyt.trained.fitting.calibration import Batches, Calibration
from dyt.trained.fitting.coverage import norms_to_replace
from dyt.trained.fitting.front_end import FrontEnd
from dyt.trained.fitting.select_best import substituted
from dyt.trained.pipeline.fit_support import sharing_weights

VERSION = 1  # of the result
_COPIES_IN_MEMORY = 2


def rank_norms(
    model: str, data: DataOptions, device: str | None, wanted: float | None
) -> dict[str, Any]:
    """What `dyt rank --json` prints. `wanted` is the mean to reach in the task's own measure."""
    task = open_model(source_named(model), data, device, copies=_COPIES_IN_MEMORY).task
    dataset = UserData(task, data).dataset
    fitted = calibration_batches(dataset, seed=0)
    norms = norms_to_replace(
        task.model, find_norms(task.model, sent_to(task.model, fitted[0])), None
    )
    held_out = Reference(task, dataset.held_out)
    own = Reference(task, dataset.held_out[:1]).compare(task.model)
    measure, wanted_mean = own.measure, wanted or own.comparison.fair_limit
    if distance(measure, wanted_mean) < 0:
        raise UserError(f"--quality is this model's {TITLES[measure]}, so 1 at most")

    alone: dict[str, Quality] = {}
    with stage("Replacing each norm alone") as update:
        for name, quality in each_alone(task, norms, fitted, dataset.validation):
            alone[name] = quality
            update(len(alone) / len(norms))
    names = sorted(alone, key=lambda name: -alone[name].distance)
    tried: dict[int, dict[str, Any]] = {}

    def is_enough(keep: list[str]) -> bool:
        copy, batches = sharing_weights(task.model), Batches(fitted[0], fitted, dataset.validation)
        with stage(f"Calibrating with {len(keep)} kept"):
            Calibration(task, copy, batches, keep=keep).run("curve")
            found = held_out.compare(copy).comparison
        tried[len(keep)] = found.summary(measure)
        if wanted is None:
            return found.is_fair_on_average
        mean = found.mean(measure)
        return mean is not None and distance(measure, mean) <= distance(measure, wanted)

    keep = fewest_to_keep(names, is_enough)
    # It differs for a model that writes text, which would take too long for each norm.
    measure_alone = alone[names[0]].measure
    return {
        "version": VERSION,
        "measure": measure,
        "quality": wanted_mean,
        "alone_measure": measure_alone,
        "alone": {name: alone[name].comparison.mean(measure_alone) for name in names},
        "tried": [{"kept": count, **tried[count]} for count in sorted(tried)],
        "keep": keep,
    }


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
