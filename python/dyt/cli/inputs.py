"""Joins the user's data to a model."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from dyt.analysis.batches import sent_to
from dyt.cli.errors import CommandError
from dyt.cli.models import Subject, choose_device, load
from dyt.cli.progress import say
from dyt.cli.reading import Found, read
from dyt.data.datasets import Dataset, Inputs, Labelled, Media, RunningText, Texts
from dyt.post_training.products import fast_products

# Tokens and pictures in a batch. On a CPU many small steps teach more than a few large ones.
_CPU_BATCH = (512, 4)
_GPU_BATCH = (4096, 32)
_TRANSCRIPT_TOKENS = 32
_CALIBRATION_BATCHES, _CALIBRATION_CLIPS = 8, 32


def open_inputs(
    model: str,
    data: Path | None,
    column: str | None,
    device: str | None,
    *,
    copies: float,
    encoding: str | None = None,
    revision: str | None = None,
) -> tuple[Subject, Dataset, list[str]]:
    """The model, its dataset, and a digest of the text or of each picture or recording."""
    subject = open_model(model, data, device, copies=copies, revision=revision)
    found = read_for(subject, data, column=column, encoding=encoding, split="train")
    return subject, dataset_of(subject, found), found.digests() if found else []


def open_model(
    model: str, data: Path | None, device: str | None, *, copies: float, revision: str | None
) -> Subject:
    require_data(data)
    if sys.stderr.isatty():
        say(f"Loading {model}")
    return load(model, choose_device(device), copies=copies, revision=revision)


def require_data(data: Path | None) -> None:
    """Called before a long download."""
    if data is not None and not data.exists():
        raise CommandError(f"the data {data} does not exist")


def read_for(subject: Subject, data: Path | None, split: str, **options: Any) -> Found | None:
    """Reads --data, and says what it found. None stands for the built-in text."""
    if data is not None:
        found = read(data, subject.modality, subject.preprocessor, split=split, **options)
        for line in found.summary():
            say(line)
        return found
    if subject.modality != "text":
        raise CommandError(
            f"the model reads {subject.modality} files, and only text is built in; "
            "pass a folder of them with --data"
        )
    if given := [name for name, value in options.items() if value is not None]:
        raise CommandError(f"--{given[0]} is for a file that is given with --data")
    return None


def dataset_of(subject: Subject, found: Found | None) -> Dataset:
    tokens, pictures = _CPU_BATCH if subject.model.device.type == "cpu" else _GPU_BATCH
    dataset: Dataset
    if found and found.media:
        dataset = Media(subject.preprocessor, list(found.media), subject.modality, pictures)
    else:
        texts = found.corpus.texts if found and found.corpus else None
        arguments = (subject.preprocessor, texts, tokens, subject.token_limit)
        if subject.predicts_next_token:
            dataset = RunningText(*arguments)
        else:
            modules = subject.sentence_modules
            dataset = Texts(*arguments, prepare=modules.prepare if modules else str)
    decodes = subject.modality == "text" or subject.model.can_generate()
    if subject.model.config.is_encoder_decoder and decodes:
        dataset = _WithDecoder(dataset, subject.model)
    return dataset


def calibration_batches(subject: Subject, dataset: Dataset, seed: int) -> list[Inputs]:
    count = _CALIBRATION_CLIPS if subject.modality == "audio" else _CALIBRATION_BATCHES
    return list(itertools.islice(dataset.stream(seed), count))


def describe_data(data: Path | None) -> str:
    """For files that get shared, so it gives no name."""
    return "built-in text" if data is None else "the user's own data"


class _WithDecoder(Dataset):
    def __init__(self, dataset: Dataset, model: Any) -> None:
        self._dataset, self._model = dataset, model

    def stream(self, seed: int) -> Iterator[Inputs]:
        return (with_decoder(self._model, inputs) for inputs in self._dataset.stream(seed))

    def epoch(self, seed: int) -> Iterator[Inputs]:
        return (with_decoder(self._model, inputs) for inputs in self._dataset.epoch(seed))

    def held_out(self) -> list[Labelled]:
        return list(map(self._complete, self._dataset.held_out()))

    def everything(self) -> Iterator[Labelled]:
        return map(self._complete, self._dataset.everything())

    def _complete(self, batch: Labelled) -> Labelled:
        return Labelled(with_decoder(self._model, batch.inputs), batch.labels)


def with_decoder(model: Any, inputs: Inputs) -> Inputs:
    """Gives a decoder something to read: the text itself, or the model's own transcript."""
    if "input_ids" not in inputs:
        with fast_products(model):
            written = model.generate(
                **sent_to(model, inputs),
                max_new_tokens=_TRANSCRIPT_TOKENS,
                return_dict_in_generate=True,
            )
        return {**inputs, "decoder_input_ids": written["sequences"].cpu()}
    ids = inputs["input_ids"]
    start = getattr(model.config, "decoder_start_token_id", None) or 0
    shifted = torch.cat([torch.full_like(ids[:, :1], start), ids[:, :-1]], dim=1)
    mask = inputs["attention_mask"]
    return {**inputs, "decoder_input_ids": shifted, "decoder_attention_mask": mask}
