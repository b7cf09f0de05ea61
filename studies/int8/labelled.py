"""The labelled data on which a model is scored, with none of dyt's own measures."""

from __future__ import annotations

import csv
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.stats
import transformers
from PIL import Image

Array = Any


class Labelled(NamedTuple):
    measure: str
    inputs: dict[str, Array]  # with the examples on the first axis
    score: Callable[[Array], float]  # from the model's last output for them, in points of 100


def read(path: Path, model: str, length: int | None) -> Labelled:
    if path.is_dir():
        return _pictures(path, model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)

    def encoded(*columns: list[str]) -> dict[str, Array]:
        padding = {"padding": "max_length", "max_length": length} if length else {"padding": True}
        options = {"truncation": True, "return_token_type_ids": True, "return_tensors": "np"}
        return dict(tokenizer(*columns, **padding, **options))

    lines = path.read_text("utf-8").splitlines()
    return (_similarities if path.suffix == ".csv" else _rankings)(lines, encoded)


def _pictures(folder: Path, model: str) -> Labelled:
    """Each picture's folder is named by its class's number."""
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    processor: Any = transformers.AutoImageProcessor.from_pretrained(model)
    pictures = [Image.open(file).convert("RGB") for file in files]
    inputs = {"pixel_values": processor(pictures, return_tensors="pt").pixel_values.numpy()}
    labels = [int(file.parent.name) for file in files]
    return Labelled("top-1 accuracy", inputs, lambda y: 100 * np.mean(y.argmax(axis=1) == labels))


def _similarities(lines: list[str], encoded: Callable[..., dict[str, Array]]) -> Labelled:
    """Each row has two sentences, and how alike they are."""
    first, second, labels = zip(*csv.reader(lines), strict=True)

    def score(embeddings: Array) -> float:
        a, b = np.split(embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True), 2)
        return float(100 * scipy.stats.spearmanr((a * b).sum(axis=1), list(map(float, labels)))[0])

    return Labelled("Spearman", encoded([*first, *second]), score)


def _rankings(lines: list[str], encoded: Callable[..., dict[str, Array]]) -> Labelled:
    """Each line has a `query`, and as many `passages`, of which the first answers it."""
    records = list(map(json.loads, lines))
    pairs = [(each["query"], passage) for each in records for passage in each["passages"]]

    def score(scores: Array) -> float:
        ranks = scipy.stats.rankdata(-scores.reshape(len(records), -1), axis=1)
        return float(100 * np.mean(1 / ranks[:, 0]))

    return Labelled("mean reciprocal rank", encoded(*map(list, zip(*pairs, strict=True))), score)
