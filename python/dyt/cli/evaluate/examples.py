"""The batches that `dyt eval` scores, with their labels."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dyt.cli.errors import CommandError
from dyt.cli.inputs import dataset_of, with_decoder
from dyt.cli.models import Subject
from dyt.cli.progress import say, stage
from dyt.cli.reading import Found
from dyt.data import media_files
from dyt.data.datasets import Inputs, Labelled, groups, shuffled
from dyt.data.records import Reader
from dyt.post_training import tasks

_BATCH = 8
_LONGEST_SECONDS = 30  # Whisper hears no more.
_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")


class Examples:
    """At most `most` of them. `names` fills as the batches are taken, with one for each label."""

    def __init__(self, subject: Subject, found: Found | None, label: str | None, most: int) -> None:
        self._subject, self._most = subject, most
        self.names: list[str] = []
        self.labels: list[Any] | None = None
        self.processor: Any = None
        self._batches: Iterator[Labelled]
        if found is None:
            self._batches = iter(dataset_of(subject, None).held_out())
        elif label is None:
            self._batches = dataset_of(subject, found).everything()
        elif found.corpus:
            self._batches = self._texts([(texts, y) for _, texts, y in found.corpus.examples])
        else:
            self._batches = self._media(list(_media_labels(found, label).items()))

    def batches(self) -> Iterator[Inputs]:
        with stage("Scoring") as update:
            for batch in self._batches:
                self.names += batch.labels
                yield batch.inputs
                if len(self.names) >= self._most:
                    break
                update(len(self.names) / self._most)

    def _draw(self, rows: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
        labelled = [row for row in rows if row[1] is not None and row[1] != ""]
        if not labelled:
            raise CommandError("no example has a label; check --label")
        if any(isinstance(label, (list, dict)) for _, label in labelled):
            raise CommandError("--label must hold one value an example; for more, use dyt.evaluate")
        if len(labelled) < len(rows):
            say(f"Skipped {len(rows) - len(labelled):,} examples with no label.")
        self._most = min(self._most, len(labelled))
        return shuffled(labelled)[: self._most]

    def _texts(self, rows: list[tuple[list[str], Any]]) -> Iterator[Labelled]:
        subject, config = self._subject, self._subject.model.config
        name = type(subject.model).__name__
        classifies = name.endswith("SequenceClassification") and not subject.embed
        embeds = subject.embed is not None or subject.model.base_model is subject.model
        translates = not embeds and config.is_encoder_decoder and subject.model.can_generate()
        if not (classifies or embeds or translates):
            raise CommandError(f"a {name} is scored without --label; for more, use dyt.evaluate")
        width = max(len(texts) for texts, _ in rows)
        if width > 2 or (embeds and width != 2):
            raise CommandError(
                f"this model is scored on {'pairs of texts' if embeds else 'one text or a pair'}; "
                "name their columns, as in --column a,b"
            )
        whole = [(texts, label if len(texts) == width else None) for texts, label in rows]
        rows = sorted(self._draw(whole), key=lambda row: sum(map(len, row[0])))  # less padding
        if not translates:
            self._set_labels([label for _, label in rows], classifies and config.num_labels > 1)
        # Without a pad token, a classifier cannot find the end of each text.
        pads = subject.preprocessor.pad_token is not None and config.pad_token_id is not None
        size = _BATCH if pads else 1
        return (self._tokenised(group, embeds, translates) for group in groups(rows, size))

    def _tokenised(
        self, rows: list[tuple[list[str], Any]], embeds: bool, translates: bool
    ) -> Labelled:
        subject, modules = self._subject, self._subject.sentence_modules
        tokenizer = subject.preprocessor
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        options = {"truncation": True, "max_length": subject.token_limit, "return_tensors": "pt"}
        options |= {"padding": embeds or len(rows) > 1, "padding_side": "right"}
        if embeds:
            columns = [[modules.prepare(t) if modules else t for texts, _ in rows for t in texts]]
        else:
            columns = [list(column) for column in zip(*(texts for texts, _ in rows), strict=True)]
        inputs = dict(tokenizer(*columns, **options))
        if translates:
            targets = tokenizer(text_target=[str(label) for _, label in rows], **options)
            inputs["labels"] = targets.input_ids.masked_fill(targets.attention_mask == 0, -100)
            inputs["decoder_attention_mask"] = targets.attention_mask
        elif embeds and subject.model.config.is_encoder_decoder:
            inputs = with_decoder(subject.model, inputs)
        return Labelled(inputs, [" | ".join(texts) for texts, _ in rows])

    def _set_labels(self, labels: list[Any], are_classes: bool) -> None:
        """A wrong label is found now, and not after every example has run."""
        config = self._subject.model.config
        if are_classes:
            self.labels = tasks.class_numbers(labels, config.id2label, config.num_labels)
        else:
            self.labels = tasks.scores(labels)

    def _media(self, rows: list[tuple[Path, Any]]) -> Iterator[Labelled]:
        rows, model = self._draw(rows), self._subject.model
        name = type(model).__name__
        if "Classification" in name:
            self._set_labels([label for _, label in rows], model.config.num_labels > 1)
        elif self._subject.processor and (name.endswith("CTC") or model.can_generate()):
            self.labels, self.processor = [label for _, label in rows], self._subject.processor
        else:
            raise CommandError(f"a {name} is scored without --label; for more, use dyt.evaluate")
        size = 1 if self._subject.modality == "audio" else _BATCH
        return map(self._loaded, groups((path for path, _ in rows), size))

    def _loaded(self, files: list[Path]) -> Labelled:
        model, prepare = self._subject.model, self._subject.preprocessor
        if self._subject.modality == "image":
            inputs = prepare(list(map(media_files.read_image, files)), return_tensors="pt")
        else:
            rate, most = prepare.sampling_rate, _LONGEST_SECONDS
            clip = media_files.read_clip(files[0], 0, rate, most + 1)
            if len(clip) > most * rate:
                raise CommandError(
                    f"{files[0]} is over {most} seconds long; cut it, with its label"
                )
            inputs = prepare([clip], sampling_rate=rate, return_tensors="pt")
        decodes = model.config.is_encoder_decoder and model.can_generate()
        batch = with_decoder(model, dict(inputs)) if decodes else dict(inputs)
        return Labelled(batch, [file.name for file in files])


def _media_labels(found: Found, label: str) -> dict[Path, Any]:
    rows = dict(found.media)
    reader = Reader(columns=["file_name", label.casefold()])
    for table in (file for file in found.skipped if file.name.lower() in _METADATA):
        for row in reader.records(table):
            if isinstance(row, dict) and (file := table.parent / str(row.get("file_name"))) in rows:
                rows[file] = row
    if any(label in row for row in rows.values()):
        return {file: row.get(label) for file, row in rows.items()}
    if label == "folder":
        return {file: file.parent.name for file in rows}
    names = ", ".join(["folder", *next(filter(None, rows.values()), {})])
    raise CommandError(
        f"the data has no column {label!r}; use one of {names}, or add a metadata.csv with the "
        f"columns file_name and {label}"
    )
