"""Scores the files of export.py against the original in float32, on data that fitted nothing.

    python studies/int8/score.py CONVERTED FILES --test WikiText=wiki.txt [--pairs stsb.csv]

The result goes to results/, for page.py. It holds nothing of the data.
"""

from __future__ import annotations

import argparse
import csv
import itertools
import re
from pathlib import Path
from typing import Any

import onnxruntime
import scipy.stats
import torch
from torch import nn

import dyt
from dyt.cli import inputs, origin
from dyt.cli.export.inputs import find_inputs
from dyt.cli.export.int8 import File
from dyt.cli.export.pooling import pooled
from dyt.cli.models import Subject
from dyt.cli.reading import read
from dyt.common.files import write_json
from dyt.data.datasets import Labelled, Texts, shuffled
from dyt.post_training.quality import closeness, output_of

VERSION = 1
_SENTENCES, _CLIPS = 500, 40


def examples(subject: Subject, path: Path) -> list[Labelled]:
    found = read(path, subject.modality, subject.preprocessor, split="test")
    dataset = inputs.dataset_of(subject, found)
    if found.corpus is None or not isinstance(dataset, Texts):
        return list(itertools.islice(dataset.everything(), _CLIPS))
    text = re.sub(r" @(.)@ | ?<unk>", r"\1", "\n".join(found.corpus.texts))  # WikiText's marks
    lines = re.split(r"(?<=\.) |\n", text)
    return dataset.labelled(shuffled([s for s in lines if len(s.split()) >= 5])[:_SENTENCES])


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
    subject = inputs.open_model(source.name, None, "cpu", copies=2, revision=source.revision)
    made_up = find_inputs(subject.model)
    assert made_up is not None
    models: dict[str, nn.Module] = {
        "original": pooled(subject.model, subject.embed),
        "dyt": pooled(dyt.from_pretrained(given.converted), subject.embed),
    }
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    for name in list(models):
        session = onnxruntime.InferenceSession(given.files / f"{name}.onnx", options)
        models[f"{name}, int8"] = File(session)

    def outputs(batch: Labelled) -> dict[str, Any]:
        return {name: output_of(m, made_up.fitted(batch.inputs)) for name, m in models.items()}

    scores: dict[str, dict[str, list[float]]] = {}
    for title, _, path in (test.partition("=") for test in given.test):
        for found in map(outputs, examples(subject, Path(path))):
            for name, ours in found.items():
                theirs = found["original"]
                measures = closeness(ours, theirs)
                measures.pop("divergence", None)
                if subject.modality != "text":
                    each = torch.cosine_similarity(ours.values, theirs.values, dim=-1)
                    measures["cosine of each token"] = each.mean(dim=1)
                for measure, values in measures.items():
                    row = scores.setdefault(f"{title}, {measure}", {})
                    row.setdefault(name, []).extend(values.tolist())
    means = {k: {name: sum(v) / len(v) for name, v in row.items()} for k, row in scores.items()}

    if given.pairs:
        with given.pairs.open(encoding="utf-8", newline="") as file:
            rows = list(csv.reader(file))
        dataset = inputs.dataset_of(subject, None)
        assert isinstance(dataset, Texts)
        vectors: dict[str, dict[str, Any]] = {name: {} for name in models}
        for batch in dataset.labelled(sorted({text for row in rows for text in row[:2]})):
            for name, ours in outputs(batch).items():
                vectors[name] |= zip(batch.labels, ours.pooled("mean"), strict=True)
        means["STS-B, Spearman"] = {
            name: scipy.stats.spearmanr(
                [float(torch.cosine_similarity(of[a], of[b], dim=0)) for a, b, _ in rows],
                [float(row[2]) for row in rows],
            ).statistic
            for name, of in vectors.items()
        }

    title = given.title or Path(record["model"]).name
    runs = [*record["earlier"], record]
    facts = {key: record[key] for key in ("int8", "versions")}
    facts |= {key: sum(run[key] or 0 for run in runs) for key in ("minutes", "steps")}
    file_name = re.sub(r"\W+", "-", title) + ("-int8" if record["int8"] else "") + ".json"
    given.results.mkdir(exist_ok=True)
    write_json(
        given.results / file_name, {"version": VERSION, "model": title, **facts, "scores": means}
    )
    for line in means.items():
        print(*line)


if __name__ == "__main__":
    main()
