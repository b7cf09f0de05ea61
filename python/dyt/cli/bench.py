"""dyt bench"""

import json
from collections.abc import Callable
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import track

from dyt.cli.exits import one_line_errors


class Dtype(str, Enum):
    float32 = "float32"
    bfloat16 = "bfloat16"


def _run(comparisons: list[Callable[[], Any]], thread_counts: list[int]) -> list[Any]:
    from dyt.bench.results import using_threads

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
            help="Time a whole model of at most 2 billion parameters, with random weights: a "
            "Hugging Face name, a folder, or with no download convnext-tiny or llama-7b-blocks."
        ),
    ] = None,
    full: Annotated[
        bool,
        typer.Option(
            "--full",
            help="For the layer: add compiled peers, adaLN and the fused add; also images and ONNX "
            "Runtime, if timm and the extra onnx are installed. Compiling takes minutes.",
        ),
    ] = False,
    threads: Annotated[
        list[int] | None,
        typer.Option(min=1, max=1024, help="By default PyTorch's count. May be repeated."),
    ] = None,
    dtype: Annotated[Dtype, typer.Option(help="The model's dtype.")] = Dtype.float32,
    mode: Annotated[
        list[str] | None,
        typer.Option(help="For a model: only inference, training or decoding. May be repeated."),
    ] = None,
    eager: Annotated[bool, typer.Option("--eager", help="Do not compile the model.")] = False,
    rounds: Annotated[
        int | None,
        typer.Option(min=6, max=10_000, help="For a model: rounds, by default 61."),
    ] = None,
    json_output: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Time DyT beside the norms on the CPU: the layer alone, or in a whole model."""
    with one_line_errors():
        import torch

        from dyt.bench import layers, models
        from dyt.bench.results import as_json

        if model is None:
            if mode or eager or rounds or dtype != Dtype.float32:
                raise ValueError("--mode, --eager, --rounds and --dtype go with --model")
            comparisons = layers.comparisons(full=full)
        else:
            if full:
                raise ValueError("--full is for the layer alone, and does not go with --model")
            if model.startswith((".", "/", "~")) and not Path(model).exists():
                raise ValueError(f"{model} does not exist; pass a folder with a config.json")
            kind = getattr(torch, dtype.value)
            comparisons = models.comparisons(
                model, kind, compiled=not eager, modes=mode, rounds=rounds
            )
        rows = _run(list(comparisons), threads or [torch.get_num_threads()])

    report = as_json(rows)
    if json_output:
        print(json.dumps(report, indent=1))
        return
    for row in rows:
        print(row.table("speed-up over the norm" if model else "speed-up of dyt"), end="\n\n")
    print(
        f"{report['processor']}, {report['backend']}, torch {report['torch']}. Times are medians "
        "of interleaved rounds, ± half the range between quartiles. Speed-ups have 95% intervals, "
        "and † marks one within the noise."
        + ("" if full or model else " Compiled norms can be faster than these: see --full.")
    )
