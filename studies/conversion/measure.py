"""Converts one model as `dyt convert` does, times that, and scores the result on other data.

    python studies/conversion/measure.py MODEL --test WikiText=wiki.txt [--dtype bfloat16]

The result goes to results/, for table.py. It holds nothing of the data.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import re
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn

import dyt
from dyt.analysis.batches import run, sent_to
from dyt.bench.results import processor_name
from dyt.cli.convert.request import Request
from dyt.cli.convert.steps import Conversion
from dyt.cli.inputs import dataset_of
from dyt.cli.reading import read
from dyt.cli.workspace import Workspace
from dyt.common.files import write_json
from dyt.common.timing import interleave, quartiles
from dyt.data.datasets import Labelled, RunningText, Texts, shuffled
from dyt.post_training.precision import running_in

VERSION = 2
ROUNDS = 15
_EXAMPLES, _TOKENS = 200, 2048  # of each set
_WINDOWS = (32, 128, 2048)  # The last is cut to the model's limit.
_LINES_IN_A_PASSAGE = 8
_TRANSCRIPT_TOKENS = 16
# WikiText comes cut into words, with marks that no model has met in its training.
_WIKITEXT_MARKS = (
    (r" @(.)@ ", r"\1"),
    (r" ?<unk>", ""),
    (r" ([.,;:!?)]|'s)", r"\1"),
    (r"\( ", "("),
)


def test_sets(conversion: Conversion, name: str, path: Path) -> dict[str, list[Labelled]]:
    subject, dataset = conversion.subject, conversion.dataset
    found = read(path, subject.modality, subject.preprocessor, split="test")
    if found.corpus is None:
        batches = dataset_of(subject, found).everything()
        first = next(batches)
        return {name: [first, *itertools.islice(batches, _EXAMPLES // len(first.labels) - 1)]}
    lines = [line for line in found.corpus.texts if not line.strip().startswith("= ")]
    for pattern, replacement in _WIKITEXT_MARKS:
        lines = [re.sub(pattern, replacement, line) for line in lines]
    if isinstance(dataset, Texts):
        sentences = [line for line in lines if len(line.split()) >= 5]
        return {name: dataset.labelled([s[:500] for s in shuffled(sentences)[:_EXAMPLES]])}
    assert isinstance(dataset, RunningText)
    starts = range(0, len(lines), _LINES_IN_A_PASSAGE)
    passages = shuffled(["\n".join(lines[i : i + _LINES_IN_A_PASSAGE]) for i in starts])
    return {
        f"{name}, {length}": dataset.labelled([p[: 8 * length] for p in passages], length, _TOKENS)
        for length in sorted({min(length, subject.token_limit) for length in _WINDOWS})
    }


def same_transcripts(conversion: Conversion, model: Any, batches: list[Labelled]) -> float:
    """The original's transcript is the decoder's input. Special tokens do not count."""
    same, decode = [], conversion.subject.processor.batch_decode
    for batch in batches:
        inputs = {key: x for key, x in batch.inputs.items() if not key.startswith("decoder_")}
        theirs = batch.inputs["decoder_input_ids"]
        ours = model.generate(**sent_to(model, inputs), max_new_tokens=2 * _TRANSCRIPT_TOKENS)
        texts = [decode(ids, skip_special_tokens=True) for ids in (ours, theirs)]
        same.append(texts[0] == texts[1])
    return sum(same) / len(same)


def accuracies(conversion: Conversion, model: nn.Module, path: Path) -> dict[str, Any]:
    """For a classifier of pictures, in folders that are named by their classes' numbers."""
    from dyt.cli.evaluate.examples import Examples

    found = read(path, "image", split="test", label="folder")
    examples = Examples(conversion.subject, found, "folder", _EXAMPLES)
    return dyt.evaluate(model, conversion.original, examples.batches(), examples.labels)


def score(conversion: Conversion, model: Any, name: str, path: Path) -> dict[str, Any]:
    if type(model).__name__.endswith("ForImageClassification"):
        with running_in(model, conversion.dtype):
            found = accuracies(conversion, model, path)
        figures = {key: {"mean": each["converted"]} for key, each in found.items()}
        figures["original_accuracy"] = {"mean": found["accuracy"]["original"]}
        return {name: {"examples": found.examples, **figures}}  # type: ignore[attr-defined]
    scores = {}
    for title, batches in test_sets(conversion, name, path).items():
        if conversion.subject.modality == "audio" and model.can_generate():
            with running_in(model, conversion.dtype):
                figures = {"transcripts": {"mean": same_transcripts(conversion, model, batches)}}
        else:
            figures = conversion.compare(model, batches)["measures"]
        scores[title] = {"examples": sum(len(batch.labels) for batch in batches), **figures}
        print(title, {key: round(each["mean"], 4) for key, each in figures.items()}, flush=True)
    return scores


@torch.no_grad()
def relative_time(conversion: Conversion, model: nn.Module) -> dict[str, float]:
    """The converted model's time over the original's, round by round."""
    batch = conversion.held_out[0].inputs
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
            conversion.dtype, scores[dtype] = getattr(torch, dtype), {}
            for name, _, path in (test.partition("=") for test in arguments.test):
                scores[dtype] |= score(conversion, model, name, Path(path))
        slowdown = relative_time(conversion, model)

    name, kept = Path(arguments.model).name, len(record["kept"])
    facts = ("method", "dtype", "minutes", "steps", "added_bytes", "stress", "versions")
    result = {
        "version": VERSION,
        "model": name,
        "processor": processor_name(),
        "threads": torch.get_num_threads(),
        "cpu_seconds": round(seconds),
        "kept": kept,
        **{fact: record[fact] for fact in facts},
        "relative_time": slowdown,
        "scores": scores,
    }
    arguments.results.mkdir(exist_ok=True)
    file = arguments.results / f"{name}-{arguments.dtype}{f'-{kept}-kept' if kept else ''}.json"
    write_json(file, result)
    print("wrote", file)


if __name__ == "__main__":
    main()
