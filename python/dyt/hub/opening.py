"""Joins the user's data to a model."""

from __future__ import annotations

import itertools
import sys
from dataclasses import dataclass
from pathlib import Path

from dyt.common.errors import UserError
from dyt.common.progress import say
from dyt.data.reading import Found, chat_template, read
from dyt.hub.loaded_model import LoadedModel, choose_device, load
from dyt.model.batches import Batch
from dyt.tasks.dataset import Dataset
from dyt.tasks.task import Task

_CALIBRATION_BATCHES, _CALIBRATION_CLIPS = 8, 32


@dataclass(frozen=True)
class DataOptions:
    """The options that say what a command reads. With no path, that is the built-in text."""

    path: Path | None = None
    column: str | None = None
    encoding: str | None = None
    prompt: str | None = None

    @property
    def description(self) -> str:
        """For files that get shared, so it gives no name."""
        return "built-in text" if self.path is None else "the user's own data"


def open_inputs(
    model: str, data: DataOptions, device: str | None, *, copies: float, revision: str | None = None
) -> tuple[LoadedModel, Dataset, list[str]]:
    """The model, its dataset, and a digest of the text or of each picture or recording."""
    subject = open_model(model, data, device, copies=copies, revision=revision)
    if (found := read_for(subject.task, data, "train")) is None:
        return subject, Dataset(subject.task, None), []
    return subject, Dataset(subject.task, found.examples), found.digests()


def open_model(
    model: str, data: DataOptions, device: str | None, *, copies: float, revision: str | None
) -> LoadedModel:
    require_data(data.path)
    if sys.stderr.isatty():
        say(f"Loading {model}")
    return load(model, choose_device(device), copies=copies, revision=revision, prompt=data.prompt)


def require_data(data: Path | None) -> None:
    """Called before a long download."""
    if data is not None and not data.exists():
        raise UserError(f"the data {data} does not exist")


def read_for(task: Task, data: DataOptions, split: str, label: str | None = None) -> Found | None:
    """Reads --data, and says what it found. None stands for the built-in text."""
    modality = str(task.processing.modality)
    if data.path is not None:
        found = read(
            data.path,
            modality,
            split=split,
            columns=task.columns if label is None else task.label_columns(),
            template=chat_template(task.processing.preprocessor),
            column=data.column,
            encoding=data.encoding,
            label=label,
        )
        for line in found.summary():
            say(line)
        return found
    if modality != "text":
        raise UserError(
            f"the model reads {modality} files, and only text is built in; "
            "pass a folder of them with --data"
        )
    options = {"column": data.column, "encoding": data.encoding, "label": label}
    if given := [name for name, value in options.items() if value is not None]:
        raise UserError(f"--{given[0]} is for a file that is given with --data")
    return None


def calibration_batches(dataset: Dataset, seed: int) -> list[Batch]:
    is_audio = dataset.task.processing.modality == "audio"
    count = _CALIBRATION_CLIPS if is_audio else _CALIBRATION_BATCHES
    return list(itertools.islice(dataset.stream(seed), count))
