"""Joins the user's data to a model."""

from __future__ import annotations

import itertools
import sys

from dyt.common.errors import UserError
from dyt.common.progress import say
from dyt.data.discovery import digest
from dyt.data.example import DataOptions
from dyt.data.reading import Found, chat_template, read
from dyt.hub.checkpoint import Checkpoint
from dyt.hub.loaded_model import LoadedModel, choose_device, load
from dyt.model.batches import Batch
from dyt.tasks.dataset import Dataset
from dyt.tasks.task import Task

_CALIBRATION_BATCHES, _CALIBRATION_CLIPS = 8, 32


class UserData:
    """The user's data, read for a task. `found` is None for the built-in text."""

    def __init__(
        self, task: Task, data: DataOptions, split: str = "train", label: str | None = None
    ) -> None:
        self.found = found = read_for(task, data, split, label)
        for line in found.summary() if found else ():
            say(line)
        self.dataset = Dataset(task, found.examples if found else None)
        self.digests = found.digests() if found else []  # of the text, or of each file
        self.fingerprint = digest("".join(self.digests).encode()) if self.digests else None


def open_model(
    source: Checkpoint, data: DataOptions, device: str | None, *, copies: float
) -> LoadedModel:
    data.require()
    if sys.stderr.isatty():
        say(f"Loading {source}")
    return load(source, choose_device(device), copies=copies, prompt=data.prompt)


def read_for(task: Task, data: DataOptions, split: str, label: str | None = None) -> Found | None:
    modality = str(task.processing.modality)
    if data.path is not None:
        return read(
            data.path,
            modality,
            split=split,
            columns=task.columns if label is None else task.label_columns(),
            template=chat_template(task.processing.preprocessor),
            column=data.column,
            encoding=data.encoding,
            label=label,
        )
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
