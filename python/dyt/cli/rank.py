"""dyt rank"""

import json
import math
import shlex
from typing import Annotated, Any

import typer

from dyt._core.measures import TITLES, distance
from dyt.cli import options
from dyt.cli.errors import CommandError, one_line_errors
from dyt.cli.progress import stage
from dyt.common.tables import Table, printable
from dyt.report.tables import interval, number

VERSION = 1  # of what --json prints
_COPIES_IN_MEMORY = 2


def rank(
    model: options.Model,
    data: options.Data = None,
    quality: Annotated[
        float | None,
        typer.Option(
            help="The mean to reach, in the first measure that dyt convert gives for this model. "
            "By default, every measure that decides must be that of a fair model."
        ),
    ] = None,
    column: options.Column = None,
    encoding: options.Encoding = None,
    prompt: options.Prompt = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Rank a model's norms by what replacing each costs, and say which to keep for a quality.

    Each norm is replaced alone, by a fitted curve. Then the costliest are kept and the rest are
    calibrated, until the fewest are found that reach --quality on held-out examples, before any
    distilling. It prints the options to paste into dyt convert. Exit status 3 means that none do.
    """
    with one_line_errors():
        if quality is not None and not 0 < quality < math.inf:
            raise CommandError(f"--quality must be above 0, but is {quality}")
        from dyt.cli.inputs import DataOptions, open_inputs

        wanted = DataOptions(data, column, encoding, prompt)
        _, dataset, _ = open_inputs(model, wanted, device, copies=_COPIES_IN_MEMORY)
        record = _ranking(dataset, quality)
        print(json.dumps(record, indent=1) if as_json else _summary(record))
    if record["keep"] is None:
        raise typer.Exit(options.POOR_STATUS)


def _ranking(dataset: Any, wanted: float | None) -> dict[str, Any]:
    from dyt.cli.convert.carrying import sharing_weights
    from dyt.cli.inputs import calibration_batches
    from dyt.post_training.calibration import Batches, Calibration
    from dyt.post_training.ranking import each_alone, fewest_to_keep
    from dyt.post_training.reach import norms_to_replace
    from dyt.tasks.quality import Quality, Reference

    task, fitted = dataset.task, calibration_batches(dataset, seed=0)
    norms = norms_to_replace(task.model, fitted[0], None)
    held_out = Reference(task, dataset.held_out)
    own = Reference(task, dataset.held_out[:1]).compare(task.model)
    measure, wanted_mean = own.measure, wanted or own.comparison.fair_limit
    if distance(measure, wanted_mean) < 0:
        raise CommandError(f"--quality is this model's {TITLES[measure]}, so 1 at most")

    alone: dict[str, Quality] = {}
    with stage("Replacing each norm alone") as update:
        for name, quality in each_alone(task, norms, fitted, dataset.validation):
            alone[name] = quality
            update(len(alone) / len(norms))
    names = sorted(alone, key=lambda name: -alone[name].distance)
    tried: dict[int, dict[str, Any]] = {}

    def is_enough(keep: list[str]) -> bool:
        model, batches = sharing_weights(task.model), Batches(fitted[0], fitted, dataset.validation)
        with stage(f"Calibrating with {len(keep)} kept"):
            Calibration(task, model, batches, keep=keep).run("curve")
            found = held_out.compare(model).comparison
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


def _summary(record: dict[str, Any]) -> str:
    title, keep, wanted = TITLES[record["measure"]], record["keep"], record["quality"]
    alone = [
        [name, f"{x:.4f}" if x is not None else number(x)] for name, x in record["alone"].items()
    ]
    tried = [[str(t["kept"]), number(t["mean"]), interval(t["interval"])] for t in record["tried"]]
    if keep is None:
        advice = [f"No choice of norms reaches {wanted:g} before distilling."]
    elif keep:
        paste = shlex.join(word for name in keep for word in ("--keep", name))
        advice = [f"To reach {wanted:g} before distilling, add this to dyt convert:", paste]
    else:
        advice = [f"No norm needs to be kept to reach {wanted:g}."]
    tables = (
        Table(["replaced alone, the costliest first", TITLES[record["alone_measure"]]], alone),
        Table(["norms kept", title, "95% interval"], tried),
    )
    return "\n\n".join([*map(str, tables), "\n".join(map(printable, advice))])
