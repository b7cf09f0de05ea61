"""One training run. Its seed alone fixes the starting weights and the order of the data."""

from __future__ import annotations

import contextlib
import math
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from arms import Arm
from corpora import Corpus, Examples
from tasks import Task
from torch import Generator, Tensor, nn

import dyt
from dyt.surgery.embedding_scale import EmbeddingScale

POINTS = 20  # on each curve
_WARM_UP = 0.05
_WEIGHT_DECAY = 0.05
_TEST_BATCH = 128


@dataclass(frozen=True)
class Setting:
    """All that the arms of a study have in common."""

    read: Callable[[Path], Corpus]
    task: Task
    build: Callable[[int, int], nn.Module]
    batch: int
    steps: int
    rate: float
    width: int = 64
    depth: int = 4  # blocks
    device: str = "cpu"


class Trial:
    def __init__(self, setting: Setting, corpus: Corpus, arm: Arm, seed: int) -> None:
        self._setting, self._corpus, self._seed = setting, corpus, seed
        torch.manual_seed(seed)
        with torch.device(setting.device):
            self.model = setting.build(setting.width, setting.depth)
        with warnings.catch_warnings():  # Some arms are meant to be bad ideas.
            warnings.simplefilter("ignore")
            arm(self.model, next(self._batches())[0])

    def start(self) -> dict[str, list[float]]:
        """Each DyT's alpha and weight, and each embedding scale."""
        values = {}
        for name, module in self.model.named_modules():
            if isinstance(module, dyt.DyT):
                values[name] = [_rounded(module.init_alpha), _rounded(module.init_weight)]
            elif isinstance(module, EmbeddingScale):
                values[name] = [_rounded(module.init_scale or 0)]
        return values

    def run(self) -> dict[str, Any]:
        """Trains with AdamW, a linear warm-up and a cosine decay to 0, and scores the result."""
        started, setting, model = time.process_time(), self._setting, self.model.train()
        groups = dyt.param_groups(model, _WEIGHT_DECAY)
        optimizer = torch.optim.AdamW(groups, setting.rate, betas=(0.9, 0.95), fused=True)
        parameters = list(model.parameters())
        every = max(setting.steps // POINTS, 1)
        losses, readings = [], []
        torch.manual_seed(self._seed)
        with self._monitored(every) as metrics:
            for step, (inputs, wanted) in zip(range(setting.steps), self._batches(), strict=False):
                done = step / setting.steps
                share = min((step + 1) / (_WARM_UP * setting.steps), 1)
                for group in optimizer.param_groups:
                    group["lr"] = setting.rate * share * (1 + math.cos(math.pi * done)) / 2
                loss = setting.task.loss(model(**inputs), wanted)
                losses.append(loss.item())
                if step % every == 0:
                    readings.append(metrics())
                if not math.isfinite(losses[-1]):
                    break
                loss.backward()
                nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
                optimizer.step()
                optimizer.zero_grad()
        return {
            "score": _finite(self._score(), digits=5),
            "losses": [_finite(part.mean().item()) for part in torch.tensor(losses).split(every)],
            "layers": {key: [_finite(r[key]) for r in readings] for key in readings[0]},
            "seconds": round(time.process_time() - started),
        }

    @contextlib.contextmanager
    def _monitored(self, every: int) -> Iterator[Callable[[], dict[str, float]]]:
        if not any(isinstance(module, dyt.DyT) for module in self.model.modules()):
            yield dict
            return
        with dyt.Monitor(self.model, every=every) as monitor, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "training is collapsing")
            yield monitor.metrics

    def _batches(self) -> Iterator[tuple[dict[str, Any], Tensor]]:
        task, examples = self._setting.task, self._corpus.training
        random, size = Generator().manual_seed(self._seed), min(self._setting.batch, len(examples))
        while True:
            order = torch.randperm(len(examples), generator=random)
            for first in range(0, len(order) - size + 1, size):
                yield self._pose(
                    task.augment(examples[order[first : first + size]], random), random
                )

    def _pose(self, batch: Examples, random: Generator) -> tuple[dict[str, Any], Tensor]:
        inputs, wanted = self._setting.task.pose(batch, random)
        device = self._setting.device
        return {name: x.to(device) for name, x in inputs.items()}, wanted.to(device)

    @torch.no_grad()
    def _score(self) -> float:
        task, random = self._setting.task, Generator().manual_seed(0)
        test: Examples = self._corpus.test[: task.tested]
        total = 0.0
        for first in range(0, len(test), _TEST_BATCH):
            inputs, wanted = self._pose(test[first : first + _TEST_BATCH], random)
            total += len(wanted) * task.score(self.model.eval()(**inputs), wanted).item()
        return total / len(test)


def _rounded(value: float, digits: int = 3) -> float:
    return float(f"{value:.{digits}g}")


def _finite(value: float, digits: int = 3) -> float | None:
    return _rounded(value, digits) if math.isfinite(value) else None
