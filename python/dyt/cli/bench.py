"""dyt bench"""

import json
from collections.abc import Callable
from enum import Enum
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table
from rich.text import Text

from dyt.bench import layers, models
from dyt.bench.results import Row, as_json, using_threads
from dyt.cli.errors import one_line_errors
from dyt.common.timing import Estimate


class Dtype(str, Enum):
    float32 = "float32"
    bfloat16 = "bfloat16"


def _time(time: Estimate) -> str:
    spread = 50 * (time.high - time.low) / time.median
    return f"{time.median:,.{1 if time.median < 100 else 0}f} ±{spread:.0f}%"


def _speedup(ratio: Estimate) -> str:
    noise = ", within the noise" if ratio.low <= 1 <= ratio.high else ""
    return f"{ratio.median:.2f}x ({ratio.low:.2f}-{ratio.high:.2f}{noise})"


def _table(rows: list[Row], of_model: bool) -> Table:
    table = Table(title=Text(rows[0].suite), box=box.SIMPLE_HEAD, title_justify="left")
    speedups = "speed-up over the norm" if of_model else "speed-up of dyt over"
    for heading in ("case", "microseconds", speedups):
        table.add_column(heading)
    for row in rows:
        table.add_row(
            f"{row.case}\n{row.dtype}\nthreads: {row.threads}",
            "\n".join(f"{name}: {_time(time)}" for name, time in row.microseconds.items()) + "\n",
            "\n".join(f"{name}: {_speedup(ratio)}" for name, ratio in row.speedups.items()),
        )
    return table


def _run(comparisons: list[Callable[[], Row]], thread_counts: list[int]) -> list[Row]:
    work = [(count, run) for count in thread_counts for run in comparisons]
    console, rows = Console(stderr=True), []
    # No refresh in the background: that thread would be timed too.
    for count, run in track(
        work, "Timing", auto_refresh=False, console=console, disable=not console.is_terminal
    ):
        with using_threads(count):
            rows.append(run())
    return rows


def bench(
    model: Annotated[
        str | None,
        typer.Option(
            help="Time a whole model, with random weights: a Hugging Face name, a folder, "
            + " or ".join(models.PRESETS)
        ),
    ] = None,
    full: Annotated[
        bool, typer.Option("--full", help="Add compiled peers, images and the fused add (slow).")
    ] = False,
    threads: Annotated[
        list[int] | None, typer.Option(min=1, max=1024, help="May be given more than once.")
    ] = None,
    dtype: Annotated[Dtype, typer.Option(help="The model's dtype.")] = Dtype.float32,
    mode: Annotated[
        list[str] | None, typer.Option(help=f"For a model: one of {', '.join(models.MODES)}.")
    ] = None,
    eager: Annotated[bool, typer.Option("--eager", help="Do not compile the model.")] = False,
    json_output: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Time DyT beside the norms on the CPU: the layer alone, or in a whole model."""
    with one_line_errors():
        if model is None:
            if mode or eager or dtype != Dtype.float32:
                raise ValueError("--mode, --eager and --dtype go with --model")
            comparisons = layers.comparisons(full=full)
        else:
            if full:
                raise ValueError("--full is for the layer alone, and does not go with --model")
            if model.startswith((".", "/", "~")) and not Path(model).exists():
                raise ValueError(f"{model} does not exist; pass a folder with a config.json")
            kind = getattr(torch, dtype.value)
            comparisons = models.comparisons(model, kind, compiled=not eager, modes=mode)
        rows = _run(list(comparisons), threads or [torch.get_num_threads()])

    report = as_json(rows)
    if json_output:
        print(json.dumps(report, indent=1))
        return
    console = Console(highlight=False)
    for suite in dict.fromkeys(row.suite for row in rows):
        console.print(_table([row for row in rows if row.suite == suite], model is not None))
    console.print(
        f"{report['processor']}, {report['backend']}, torch {report['torch']}. Times are medians "
        "of interleaved rounds, ± half the range between quartiles; speed-ups have 95% intervals."
        + ("" if full or model else " Compiled norms can be faster than these: see --full."),
        markup=False,
    )
