"""dyt rank"""

import itertools
import json
import math
import shlex
from typing import Annotated, Any

import typer

import dyt
from dyt.cli import options
from dyt.cli.errors import CommandError, one_line_errors
from dyt.cli.progress import stage
from dyt.common.tables import Table, printable
from dyt.report.tables import MEASURES, interval, number

VERSION = 1  # of what --json prints
_COPIES_IN_MEMORY = 2
_SCORED_BATCHES = 4


def rank(
    model: options.Model,
    data: options.Data = None,
    quality: Annotated[
        float | None,
        typer.Option(
            help="The mean to reach, in the measure of dyt convert. By default that of a fair "
            "model: a cosine of 0.95, a divergence of 0.3 nats or a relative error of 0.2."
        ),
    ] = None,
    column: options.Column = None,
    encoding: options.Encoding = None,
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
        from dyt.cli.inputs import open_inputs

        subject, dataset, _ = open_inputs(
            model, data, column, device, copies=_COPIES_IN_MEMORY, encoding=encoding
        )
        record = _ranking(subject, dataset, quality)
        print(json.dumps(record, indent=1) if as_json else _summary(record))
    if record["keep"] is None:
        raise typer.Exit(options.POOR_STATUS)


def _ranking(subject: Any, dataset: Any, wanted: float | None) -> dict[str, Any]:
    from dyt.cli.convert.carrying import sharing_weights
    from dyt.cli.inputs import calibration_batches
    from dyt.post_training.calibration import norms_to_replace
    from dyt.post_training.quality import HIGHER_IS_BETTER, LIMITS, compare, distance
    from dyt.post_training.ranking import each_alone, fewest_to_keep

    original, fitted = subject.model, calibration_batches(subject, dataset, seed=0)
    held_out = [(batch.inputs, batch.labels) for batch in dataset.held_out()]
    norms = norms_to_replace(original, fitted[0], None)
    scored = list(itertools.islice(dataset.stream(seed=1), _SCORED_BATCHES))
    alone: dict[str, float] = {}
    with stage("Replacing each norm alone") as update:
        for name, measure, mean in each_alone(original, norms, fitted, scored, subject.embed):
            if measure in HIGHER_IS_BETTER and (wanted or 0) > 1:
                raise CommandError(f"--quality is a {measure} for this model, so 1 at most")
            alone[name] = mean
            update(len(alone) / len(norms))
    names = sorted(alone, key=lambda name: -distance(measure, alone[name]))
    tried: dict[int, dict[str, Any]] = {}

    def mean_with(keep: list[str]) -> Any:
        with stage(f"Calibrating with {len(keep)} kept"):
            model = dyt.calibrate(sharing_weights(original), fitted, method="curve", keep=keep)
            found = compare(model, original, held_out, embed=subject.embed)
        tried[len(keep)] = found["measures"][measure]
        return tried[len(keep)]["mean"]

    wanted = wanted or LIMITS[measure][1]
    keep = fewest_to_keep(names, measure, wanted, mean_with)
    return {
        "version": VERSION,
        "measure": measure,
        "quality": wanted,
        "alone": {name: alone[name] if math.isfinite(alone[name]) else None for name in names},
        "tried": [{"kept": count, **tried[count]} for count in sorted(tried)],
        "keep": keep,
    }


def _summary(record: dict[str, Any]) -> str:
    title, keep, wanted = MEASURES[record["measure"]], record["keep"], record["quality"]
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
        Table(["replaced alone, the costliest first", title], alone),
        Table(["norms kept", title, "95% interval"], tried),
    )
    return "\n\n".join([*map(str, tables), "\n".join(map(printable, advice))])
