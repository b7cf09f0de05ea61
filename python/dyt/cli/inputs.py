"""Joins the user's data to a model."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from dyt.analysis.batches import sent_to
from dyt.cli.errors import CommandError
from dyt.cli.models import Subject, choose_device, load
from dyt.cli.progress import say
from dyt.data.datasets import Dataset, Inputs, Labelled, Media, RunningText, Texts
from dyt.data.files import find_files, fingerprint
from dyt.data.text_files import read_texts

# Tokens and pictures in a batch. On a CPU many small steps teach more than a few large ones.
_CPU_BATCH = (512, 4)
_GPU_BATCH = (4096, 32)
_TRANSCRIPT_TOKENS = 32


def open_inputs(
    model: str, data: Path | None, column: str | None, device: str | None, *, copies: float
) -> tuple[Subject, Dataset, str]:
    """The model, its dataset, and a fingerprint of the data's files."""
    if data is not None and not data.exists():  # Say so before a long download.
        raise CommandError(f"the data {data} does not exist")
    if sys.stderr.isatty():
        say(f"Loading {model}")
    subject = load(model, choose_device(device), copies=copies)
    if data is None and subject.modality != "text":
        raise CommandError(
            f"{model} reads {subject.modality} files, and only text is built in; "
            "pass a folder of them with --data"
        )
    if column is not None and (data is None or subject.modality != "text"):
        raise CommandError("--column names the text in a CSV or JSON file given with --data")

    files = [] if data is None else find_files(data, subject.modality)
    tokens, pictures = _CPU_BATCH if subject.model.device.type == "cpu" else _GPU_BATCH
    dataset: Dataset
    if subject.modality == "text":
        texts = read_texts(files, column) if files else None
        arguments = (subject.preprocessor, texts, tokens, subject.token_limit)
        if subject.predicts_next_token:
            dataset = RunningText(*arguments)
        else:
            modules = subject.sentence_modules
            dataset = Texts(*arguments, prepare=modules.prepare if modules else str)
    else:
        dataset = Media(subject.preprocessor, files, subject.modality, pictures)
    decodes = subject.modality == "text" or subject.model.can_generate()
    if subject.model.config.is_encoder_decoder and decodes:
        dataset = _WithDecoder(dataset, subject.model)
    return subject, dataset, fingerprint(files)


def describe_data(data: Path | None) -> str:
    """For files that get shared, so it gives no name."""
    return "built-in text" if data is None else "the user's own data"


class _WithDecoder(Dataset):
    """Gives a decoder something to read: the text itself, or the model's own transcript."""

    def __init__(self, dataset: Dataset, model: Any) -> None:
        self._dataset, self._model = dataset, model

    def stream(self, seed: int) -> Iterator[Inputs]:
        return map(self._complete, self._dataset.stream(seed))

    def held_out(self) -> list[Labelled]:
        return [Labelled(self._complete(b.inputs), b.labels) for b in self._dataset.held_out()]

    def once(self) -> Iterator[Inputs]:
        return map(self._complete, self._dataset.once())

    def _complete(self, inputs: Inputs) -> Inputs:
        model = self._model
        if "input_ids" not in inputs:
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
