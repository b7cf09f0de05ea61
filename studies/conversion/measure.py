"""Converts one model as `dyt convert` does, times that, and scores the result on other data.

    python studies/conversion/measure.py MODEL --test WikiText=wiki.txt [--dtype bfloat16]

The result goes to results/, for table.py. It holds nothing of the data.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import math
import re
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

import dyt
from dyt.analysis.batches import run
from dyt.bench.results import processor_name
from dyt.cli.convert.request import Request
from dyt.cli.convert.steps import Conversion
from dyt.cli.reading import read
from dyt.cli.workspace import Workspace
from dyt.common.files import write_json
from dyt.common.timing import interleave, quartiles
from dyt.post_training.precision import running_in
from dyt.tasks.dataset import Dataset, shuffled
from dyt.tasks.encoding import Encoded, groups
from dyt.tasks.language import LanguageModelling
from dyt.tasks.quality import Reference
from dyt.tasks.task import Task

VERSION = 2
ROUNDS = 15
_EXAMPLES, _TOKENS = 200, 2048  # of each set
_WINDOWS = (32, 128, 2048)  # The last is cut to the model's limit.
_LINES_IN_A_PASSAGE = 8
# WikiText comes cut into words, with marks that no model has met in its training.
_WIKITEXT_MARKS = (
    (r" @(.)@ ", r"\1"),
    (r" ?<unk>", ""),
    (r" ([.,;:!?)]|'s)", r"\1"),
    (r"\( ", "("),
)


def unmarked(text: str) -> str:
    for pattern, replacement in _WIKITEXT_MARKS:
        text = re.sub(pattern, replacement, text)
    return text


def test_sets(task: Task, name: str, path: Path) -> dict[str, list[Encoded]]:
    found = read(path, str(task.processing.modality), split="test", columns=task.columns)
    if not isinstance(task, LanguageModelling):
        examples = [
            replace(each, texts=tuple(unmarked(text)[:500] for text in each.texts))
            for each in found.examples
            if each.file or (len(str(each).split()) >= 5 and not str(each).strip().startswith("= "))
        ]
        return {name: list(Dataset(task, examples).everything(_EXAMPLES))}
    lines = (unmarked(line) for line in found.texts if not line.strip().startswith("= "))
    passages = shuffled(["\n".join(group) for group in groups(lines, _LINES_IN_A_PASSAGE)])
    sets, encoder = {}, task.encoder
    for length in sorted({min(length, task.processing.token_limit) for length in _WINDOWS}):
        windows = encoder.windows((encoder.ids_of(p[: 8 * length]) for p in passages), [length])
        count = math.ceil(_TOKENS / max(length, encoder.batch_tokens))
        sets[f"{name}, {length}"] = list(itertools.islice(windows, count))
    return sets


def accuracies(task: Task, model: nn.Module, path: Path) -> dict[str, Any]:
    """For a classifier of pictures, in folders that are named by their classes' numbers."""
    examples = shuffled(read(path, "image", split="test", label="folder").examples)[:_EXAMPLES]
    batches = (batch.inputs for batch in task.batches(examples))
    found = dyt.evaluate(model, task.model, batches, [each.label for each in examples])
    figures = {key: {"mean": each["converted"]} for key, each in found.items()}
    figures["original_accuracy"] = {"mean": found["accuracy"]["original"]}
    return {"examples": len(examples), **figures}


def score(task: Task, model: nn.Module, name: str, path: Path) -> dict[str, Any]:
    if type(model).__name__.endswith("ForImageClassification"):
        return {name: accuracies(task, model, path)}
    scores = {}
    for title, batches in test_sets(task, name, path).items():
        quality = Reference(task, batches).compare(model)
        figures = quality.as_json()["measures"]
        if shares := quality.comparison.values("text_agreement"):
            figures["transcripts"] = {"mean": shares.count(1) / len(shares)}
        scores[title] = {"examples": len(quality.examples), **figures}
        print(title, {key: each["mean"] for key, each in figures.items()}, flush=True)
    return scores


@torch.no_grad()
def relative_time(conversion: Conversion, model: nn.Module) -> dict[str, float]:
    """The converted model's time over the original's, round by round."""
    batch = conversion.dataset.held_out[0].inputs
    models = {"original": conversion.original, "converted": model}
    jobs = {name: functools.partial(run, each, batch) for name, each in models.items()}
    times = interleave(jobs, ROUNDS, time.process_time)
    ratios = [a / b for a, b in zip(times["converted"], times["original"], strict=True)]
    return vars(quartiles(ratios))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("--test", action="append", default=[], metavar="NAME=PATH")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--minutes", type=float, default=0)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--also", metavar="DTYPE", help="scores the same model in this type too")
    parser.add_argument("--keep", action="append", default=[])
    parser.add_argument("--results", type=Path, default=Path(__file__).with_name("results"))
    parser.add_argument("--output", type=Path, help="keep the converted model in this folder")
    arguments = parser.parse_args()
    options = {key: getattr(arguments, key) for key in ("data", "minutes", "dtype", "keep")}

    with tempfile.TemporaryDirectory() as scratch:
        output, started = arguments.output or Path(scratch, "model"), time.process_time()
        with Workspace(output, marker="conversion.json", overwrite=True, resumes=True) as workspace:
            conversion = Conversion(workspace, Request(arguments.model, **options))
            record = conversion.run()
        seconds = time.process_time() - started
        model = dyt.from_pretrained(output).to(conversion.original.device)
        scores: dict[str, dict[str, Any]] = {}
        for dtype in filter(None, (arguments.dtype, arguments.also)):
            scores[dtype] = {}
            with running_in(model, getattr(torch, dtype)):
                for name, _, path in (test.partition("=") for test in arguments.test):
                    scores[dtype] |= score(conversion.task, model, name, Path(path))
        slowdown = relative_time(conversion, model)

    name, kept = Path(arguments.model).name, len(record["kept"])
    facts = ("method", "dtype", "minutes", "steps", "added_bytes", "versions")
    result = {
        "version": VERSION,
        "model": name,
        "processor": processor_name(),
        "threads": torch.get_num_threads(),
        "cpu_seconds": round(seconds),
        "kept": kept,
        **{fact: record[fact] for fact in facts},
        # By this table.py knows a language model.
        "stress": record["stress"] if isinstance(conversion.task, LanguageModelling) else None,
        "relative_time": slowdown,
        "scores": scores,
    }
    arguments.results.mkdir(exist_ok=True)
    file = arguments.results / f"{name}-{arguments.dtype}{f'-{kept}-kept' if kept else ''}.json"
    write_json(file, result)
    print("wrote", file)


if __name__ == "__main__":
    main()
