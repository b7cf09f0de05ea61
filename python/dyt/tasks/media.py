"""Pictures in batches, and clips of audio one at a time, so that nothing is padded."""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from dyt._core.measures import MOST_HELD_OUT_PICTURES
from dyt.data import media_files
from dyt.data.discovery import DataError
from dyt.data.example import Example
from dyt.tasks.encoding import Encoded, Encoder, groups

_PICTURES = 4
_LONGEST_SECONDS = 30  # Whisper hears no more.
# A clip that fills less than this share of the model's input is joined with others of its pool.
_SHORT, _POOL, _PAUSES_A_SECOND = 0.5, 64, 3


class _MediaEncoder(Encoder):
    def key(self, example: Example) -> str:
        """By file, since the clips of one recording share a voice and a room."""
        return media_files.identify(_file(example))

    def units(self, examples: Sequence[Example]) -> list[Example]:
        return list({self.key(example): example for example in examples}.values())


class PictureEncoder(_MediaEncoder):
    held_out = MOST_HELD_OUT_PICTURES

    def pieces(self, examples: Sequence[Example]) -> list[Example]:
        return [example for example in examples if media_files.count_pictures(_file(example))]

    def batches(self, examples: Iterable[Example], *, to_fit: bool = False) -> Iterator[Encoded]:
        for group in groups(examples, _PICTURES * self.batch_factor):
            pictures = [media_files.read_image(_file(example)) for example in group]
            yield Encoded(dict(self.processing.preprocessor(pictures, return_tensors="pt")), group)


class AudioEncoder(_MediaEncoder):
    held_out = 64

    def pieces(self, examples: Sequence[Example]) -> list[Example]:
        return [
            replace(example, clip=clip)
            for example in examples
            for clip in range(media_files.count_clips(_file(example)))
        ]

    def batches(self, examples: Iterable[Example], *, to_fit: bool = False) -> Iterator[Encoded]:
        """To fit on, short clips also come joined, for a model that pads each to 30 seconds."""
        room = getattr(self.processing.preprocessor, "n_samples", 0) if to_fit else 0
        rng = random.Random(0)
        for pool in groups(examples, _POOL if room else 1):
            clips = {example: self._read(example) for example in pool}
            for example in pool:
                yield self._encode(clips[example], example)
                if len(clips[example]) < _SHORT * room and example.label is None:
                    yield self._joined(rng.sample(list(clips.items()), len(clips)), room)

    def _joined(self, clips: Sequence[tuple[Example, Any]], room: int) -> Encoded:
        """Otherwise nearly all of a fit's frames would be silence."""
        pause = self.processing.preprocessor.sampling_rate // _PAUSES_A_SECOND
        wave = np.concatenate([np.pad(clip, (0, pause)) for _, clip in clips])[:room]
        return self._encode(wave, Example(tuple(f"{each}#{each.clip}" for each, _ in clips)))

    def _encode(self, wave: Any, example: Example) -> Encoded:
        extractor = self.processing.preprocessor
        inputs = extractor([wave], sampling_rate=extractor.sampling_rate, return_tensors="pt")
        return Encoded(dict(inputs), [example])

    def _read(self, example: Example) -> Any:
        rate = self.processing.preprocessor.sampling_rate
        if example.label is None:
            clip = media_files.read_clip(_file(example), example.clip, rate)
        else:  # A label is that of the whole recording.
            clip = media_files.read_clip(_file(example), 0, rate, _LONGEST_SECONDS + 1)
        if len(clip) > _LONGEST_SECONDS * rate:
            raise DataError(
                f"{example.file} is over {_LONGEST_SECONDS} seconds; cut it, with its label"
            )
        return clip


def _file(example: Example) -> Path:
    return cast(Path, example.file)
