"""dyt rank"""

import json
import math
from typing import Annotated

import typer

from dyt.cli import options
from dyt.cli.exits import exit_if_poor, one_line_errors
from dyt.common.errors import UserError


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
            raise UserError(f"--quality must be above 0, but is {quality}")
        from dyt.cli.summaries import ranking_summary
        from dyt.data.example import DataOptions
        from dyt.trained.ranking import rank_norms

        record = rank_norms(model, DataOptions(data, column, encoding, prompt), device, quality)
        print(json.dumps(record, indent=1) if as_json else ranking_summary(record))
    exit_if_poor(record["keep"] is None)
