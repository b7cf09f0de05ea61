"""What a model is trained to do, and how it is scored."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import torch
from corpora import CLASSES, CLIP, SIDE, Examples
from torch import Generator, Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

_TIMES = 1000
_SAMPLING_STEPS = 25


class Task(ABC):
    measure = "loss"
    tested = 10_000  # examples, at most

    @abstractmethod
    def pose(self, batch: Examples, random: Generator) -> tuple[dict[str, Any], Tensor]:
        """The model's keyword arguments, and what it should answer."""

    @abstractmethod
    def loss(self, output: Tensor, wanted: Tensor) -> Tensor: ...

    def score(self, output: Tensor, wanted: Tensor) -> Tensor:
        return self.loss(output, wanted)

    def augment(self, batch: Examples, random: Generator) -> Examples:
        return batch

    def samples(self, model: nn.Module) -> Tensor | None:
        """Pictures from -1 to 1, if this task makes any."""
        return None


class Classifying(Task):
    measure = "accuracy"

    def __init__(self, argument: str) -> None:
        self._argument = argument

    def pose(self, batch: Examples, random: Generator) -> tuple[dict[str, Any], Tensor]:
        return {self._argument: batch.inputs}, batch.labels

    def loss(self, output: Tensor, wanted: Tensor) -> Tensor:
        return cross_entropy(output, wanted)

    def score(self, output: Tensor, wanted: Tensor) -> Tensor:
        return 100 * (output.argmax(-1) == wanted).float().mean()


class Listening(Classifying):
    def augment(self, batch: Examples, random: Generator) -> Examples:
        """There are few recordings, so each batch starts at another moment."""
        shift = int(torch.randint(CLIP // 8, (), generator=random))
        return Examples(batch.inputs.roll(shift, dims=1), batch.labels)


class NextByte(Task):
    tested = 1024

    def pose(self, batch: Examples, random: Generator) -> tuple[dict[str, Any], Tensor]:
        return {"input_ids": batch.inputs.long()}, batch.labels[:, 1:].long()

    def loss(self, output: Tensor, wanted: Tensor) -> Tensor:
        return cross_entropy(output[:, :-1].flatten(0, 1), wanted.flatten())


class Continuing(NextByte):
    """An encoder reads the first half of the window, and a decoder predicts the second."""

    def pose(self, batch: Examples, random: Generator) -> tuple[dict[str, Any], Tensor]:
        first, second = batch.inputs.long().chunk(2, dim=1)
        return {"input_ids": first, "decoder_input_ids": second}, second[:, 1:]


class Denoising(Task):
    """Predicts the noise, under DDPM's linear schedule."""

    tested = 2000
    _signal = (1 - torch.linspace(1e-4, 0.02, _TIMES)).cumprod(0)  # its share of the variance

    def pose(self, batch: Examples, random: Generator) -> tuple[dict[str, Any], Tensor]:
        times = torch.randint(_TIMES, (len(batch),), generator=random)
        noise = torch.randn(batch.inputs.shape, generator=random)
        signal = self._signal[times].view(-1, 1, 1, 1)
        noisy = signal.sqrt() * batch.inputs + (1 - signal).sqrt() * noise
        return {"hidden_states": noisy, "timestep": times, "class_labels": batch.labels}, noise

    def loss(self, output: Tensor, wanted: Tensor) -> Tensor:
        return mse_loss(output, wanted)

    def samples(self, model: nn.Module) -> Tensor:
        """One of each class, from the same noise for every model."""
        from diffusers import DDPMScheduler

        scheduler, random = DDPMScheduler(_TIMES), Generator().manual_seed(0)
        scheduler.set_timesteps(_SAMPLING_STEPS)
        x = torch.randn(CLASSES, 1, SIDE, SIDE, generator=random)
        for time in scheduler.timesteps:
            noise = model(x, time.expand(CLASSES), torch.arange(CLASSES)).sample
            x = scheduler.step(noise, time, x, generator=random).prev_sample
        return x
