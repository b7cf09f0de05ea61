"""Converts one model with `dyt convert`, times that, and scores the result on other data.

    python studies/conversion/measure.py MODEL --test PATH [--test PATH] [OPTIONS OF THE COMMAND]

The result goes to results/, for table.py. It holds nothing of the data.
"""

from __future__ import annotations

import argparse
import functools
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from scores import SCORES

import dyt
from dyt.bench.results import processor_name
from dyt.common.files import write_json
from dyt.common.timing import interleave, quartiles

VERSION = 3
_ROUNDS = 9
_POOR = 3  # the command's exit status, with a folder all the same


def convert(model: str, folder: Path, options: list[str]) -> dict[str, Any]:
    """What the command cost. A folder that this script has made before is used again."""
    note = folder.with_name(f"{folder.name}.cost.json")
    if not note.exists():
        command = [sys.executable, "-m", "dyt", "convert", model, "-o", str(folder), *options]
        if (status := subprocess.run(command, check=False).returncode) not in (0, _POOR):
            sys.exit(status)
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        seconds = round(used.ru_utime + used.ru_stime)
        write_json(note, {"cpu_seconds": seconds, "peak_bytes": 1024 * used.ru_maxrss})
    return dict(json.loads(note.read_bytes()))


def relative_time(original: Any, converted: Any, batch: dict[str, Any]) -> dict[str, float]:
    """The converted model's time over the original's, round by round."""
    models = {"original": original, "converted": converted}
    jobs = {name: functools.partial(each, **batch) for name, each in models.items()}
    times = interleave(jobs, _ROUNDS, time.process_time)
    ratios = [a / b for a, b in zip(times["converted"], times["original"], strict=True)]
    return vars(quartiles(ratios))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--test", action="append", type=Path, required=True)
    parser.add_argument("--windows", type=int, default=16, help="of 128 tokens, from each text")
    parser.add_argument("--results", type=Path, default=Path(__file__).with_name("results"))
    parser.add_argument("--output", type=Path, help="keep the converted model in this folder")
    arguments, options = parser.parse_known_args()

    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.output or Path(scratch, "model")
        cost = convert(arguments.model, folder, options)
        record = json.loads((folder / "conversion.json").read_bytes())
        converted = dyt.from_pretrained(folder)
        original = getattr(transformers, type(converted).__name__).from_pretrained(
            arguments.model, dtype=torch.float32
        )
        figures, batch = SCORES[record["task"]](original.eval(), converted, arguments)
        slowdown = relative_time(original, converted, batch)

    size = sum(parameter.nbytes for parameter in original.parameters())
    facts = ("task", "method", "minutes", "steps", "verdict", "added_bytes", "versions")
    result = {
        "version": VERSION,
        "model": Path(arguments.model).name,
        "processor": processor_name(),
        "threads": torch.get_num_threads(),
        "has_data": "--data" in options,
        **{fact: record[fact] for fact in facts},
        **cost,
        "bytes": size,
        "relative_time": slowdown,
        "figures": figures,
    }
    arguments.results.mkdir(exist_ok=True)
    name = f"{result['model']}-{record['method']}-{record['minutes'] or 0:g}"
    write_json(arguments.results / f"{name}{'-data' * result['has_data']}.json", result)
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
