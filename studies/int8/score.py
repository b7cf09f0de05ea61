"""Scores the files of export.py against the original in float32, on data that fitted nothing.

    python studies/int8/score.py CONVERTED FILES --test WikiText=wiki.txt [--pairs stsb.csv]

The result goes to results/, for page.py. It holds nothing of the data.
"""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import onnxruntime
import torch
from torch import nn

import dyt
from dyt.analysis.batches import run
from dyt.cli import inputs, origin
from dyt.cli.export.inputs import find_inputs
from dyt.cli.export.int8 import File
from dyt.cli.reading import read
from dyt.common.files import write_json
from dyt.data.example import Example
from dyt.tasks.dataset import Dataset
from dyt.tasks.encoding import Encoded
from dyt.tasks.evaluation import Scoring
from dyt.tasks.quality import Reference
from dyt.tasks.task import Task

VERSION = 1
_SENTENCES, _CLIPS = 500, 40
_MEASURES = ("cosine", "agreement", "relative_error")  # The first that a task has is given.


def examples(task: Task, path: Path) -> Iterable[Encoded]:
    found = read(path, str(task.processing.modality), split="test")
    if found.corpus is None:
        return Dataset(task, found.examples).everything(_CLIPS)
    text = re.sub(r" @(.)@ | ?<unk>", r"\1", "\n".join(found.texts))  # WikiText's marks
    lines = [Example((s,)) for s in re.split(r"(?<=\.) |\n", text) if len(s.split()) >= 5]
    return Dataset(task, lines).everything(_SENTENCES)


def closeness(reference: Reference, model: nn.Module) -> dict[str, float | None]:
    task, comparison = reference.task, reference.compare(model).comparison
    measure = next(name for name in _MEASURES if name in comparison.measures)
    found = {measure: comparison.mean(measure)}
    if task.processing.modality != "text":
        means = []
        for batch in (each.inputs for each in reference.batches):
            ours, theirs = (task.read(run(m, batch), batch).values for m in (model, task.model))
            means.append(torch.cosine_similarity(ours, theirs, dim=-1).mean(dim=1))
        found["cosine of each token"] = float(torch.cat(means).mean())
    return found


def spearman(task: Task, model: nn.Module, batches: list[Encoded]) -> float:
    scoring = Scoring(task, has_labels=True)
    for batch in batches:
        scoring.add(model, batch)
    labels = [each.label for each in scoring.quality.examples if each.label is not None]
    return float(scoring.result(task.mapped_labels(labels))["spearman"]["converted"])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("converted")
    parser.add_argument("files", type=Path)
    parser.add_argument("--original")
    parser.add_argument("--title", help="of the model, if it is not on the Hub")
    parser.add_argument("--test", action="append", default=[], metavar="NAME=PATH")
    parser.add_argument("--pairs", type=Path, help="a CSV of two sentences and their similarity")
    parser.add_argument("--results", type=Path, default=Path(__file__).with_name("results"))
    given = parser.parse_args()
    record = origin.read_record(given.converted)
    source = origin.find_original(given.converted, record, given.original)
    no_data = inputs.DataOptions()
    task = inputs.open_model(source.name, no_data, "cpu", copies=2, revision=source.revision).task
    made_up = find_inputs(task.model)
    assert made_up is not None
    models = {"original": task.model, "dyt": dyt.from_pretrained(given.converted)}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    for name in list(models):
        session = onnxruntime.InferenceSession(given.files / f"{name}.onnx", options)
        models[f"{name}, int8"] = File(session)

    def fitted(batches: Iterable[Encoded]) -> list[Encoded]:
        return [replace(batch, inputs=made_up.fitted(batch.inputs)) for batch in batches]

    means: dict[str, dict[str, float | None]] = {}
    for title, _, path in (test.partition("=") for test in given.test):
        reference = Reference(task, fitted(examples(task, Path(path))))
        for name, model in models.items():
            for measure, mean in closeness(reference, model).items():
                means.setdefault(f"{title}, {measure}", {})[name] = mean
    if given.pairs:
        pairs = read(given.pairs, "text", split="test", columns=task.label_columns(), label="3")
        batches = fitted(task.labelled_batches(pairs.examples))
        means["STS-B, Spearman"] = {name: spearman(task, m, batches) for name, m in models.items()}

    title = given.title or Path(record["model"]).name
    runs = [*record["earlier"], record]
    facts = {key: record[key] for key in ("int8", "versions")}
    facts |= {key: sum(each[key] or 0 for each in runs) for key in ("minutes", "steps")}
    file_name = re.sub(r"\W+", "-", title) + ("-int8" if record["int8"] else "") + ".json"
    given.results.mkdir(exist_ok=True)
    write_json(
        given.results / file_name, {"version": VERSION, "model": title, **facts, "scores": means}
    )
    for line in means.items():
        print(*line)


if __name__ == "__main__":
    main()
