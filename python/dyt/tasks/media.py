"""Pictures in batches, and clips of audio one at a time, so that nothing is padded."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

from dyt.data import media_files
from dyt.data.example import Example
from dyt.data.files import DataError
from dyt.tasks.encoding import Encoded, Encoder, groups

_PICTURES = 4
_LONGEST_SECONDS = 30  # Whisper hears no more.


class _MediaEncoder(Encoder):
    def key(self, example: Example) -> str:
        """By file, since the clips of one recording share a voice and a room."""
        return media_files.identify(_file(example))

    def units(self, examples: Sequence[Example]) -> list[Example]:
        return list({self.key(example): example for example in examples}.values())


class PictureEncoder(_MediaEncoder):
    held_out = 128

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
        extractor = self.processing.preprocessor
        rate = extractor.sampling_rate
        for example in examples:
            if example.label is None:
                clip = media_files.read_clip(_file(example), example.clip, rate)
            else:  # A label is that of the whole recording.
                clip = media_files.read_clip(_file(example), 0, rate, _LONGEST_SECONDS + 1)
            if len(clip) > _LONGEST_SECONDS * rate:
                raise DataError(
                    f"{example.file} is over {_LONGEST_SECONDS} seconds; cut it, with its label"
                )
            inputs = extractor([clip], sampling_rate=rate, return_tensors="pt")
            yield Encoded(dict(inputs), [example])


def _file(example: Example) -> Path:
    return cast(Path, example.file)
