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
from torch.optim import Optimizer

import dyt
from dyt.common.tensors import tensors_in
from dyt.edits.embedding_scale import EmbeddingScale

POINTS = 20  # on each curve
_WARM_UP = 0.05
_WEIGHT_DECAY = 0.05
_TEST_BATCH = 128


def adamw(model: nn.Module, rate: float) -> list[Optimizer]:
    groups = dyt.param_groups(model, _WEIGHT_DECAY)
    return [torch.optim.AdamW(groups, rate, betas=(0.9, 0.95), fused=True)]


def muon(model: nn.Module, rate: float) -> list[Optimizer]:
    """Muon for the blocks' matrices, and Adam at high rates for the rest, as is usual with it."""
    matrices = [p for p in model.get_submodule("blocks").parameters() if p.ndim == 2]
    groups = [
        {"params": [model.get_parameter("tokens.weight")], "lr": 10 * rate},
        {"params": [model.get_parameter("head.weight")], "lr": rate / 2},
        {"params": [p for p in model.parameters() if p.ndim < 2], "lr": rate},
    ]
    return [
        torch.optim.Muon(matrices, rate, weight_decay=0),
        torch.optim.Adam(groups, betas=(0.8, 0.95), fused=True),
    ]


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
    optimizers: Callable[[nn.Module, float], list[Optimizer]] = adamw
    tested: int | None = None  # examples, in place of the task's own number
    autocast: bool = False  # to bfloat16, as wide models are trained


class Trial:
    def __init__(self, setting: Setting, corpus: Corpus, arm: Arm, seed: int) -> None:
        self._setting, self._corpus, self._seed = setting, corpus, seed
        torch.manual_seed(seed)
        with torch.device(setting.device):
            self.model = setting.build(setting.width, setting.depth)
        with warnings.catch_warnings():  # Some arms are meant to be bad ideas.
            warnings.simplefilter("ignore")
            arm(self.model, self.example())

    def example(self) -> dict[str, Any]:
        return next(self._batches())[0]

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
        """Trains the model, and scores the result."""
        started, every = time.process_time(), max(self._setting.steps // POINTS, 1)
        losses, readings = [], []
        with self._monitored(every) as metrics:
            for step, loss in enumerate(self.steps()):
                losses.append(loss)
                if step % every == 0:
                    readings.append(metrics())
        parts = torch.tensor(losses).split(every)
        return {
            "score": _finite(self._score(), digits=5),
            "losses": [_finite(part.mean().item(), digits=4) for part in parts],
            "layers": {key: [_finite(r[key]) for r in readings] for key in readings[0]},
            "seconds": round(time.process_time() - started),
        }

    def steps(self) -> Iterator[float]:
        """Yields the loss of each step, under a linear warm-up and a cosine decay to 0."""
        setting, parameters = self._setting, list(self.model.train().parameters())
        optimizers = setting.optimizers(self.model, setting.rate)
        peaks = [(group, group["lr"]) for each in optimizers for group in each.param_groups]
        torch.manual_seed(self._seed)
        for step, (inputs, wanted) in zip(range(setting.steps), self._batches(), strict=False):
            share = min((step + 1) / (_WARM_UP * setting.steps), 1)
            for group, peak in peaks:
                group["lr"] = peak * share * (1 + math.cos(math.pi * step / setting.steps)) / 2
            loss = setting.task.loss(self.forward(inputs), wanted)
            yield loss.item()
            if not loss.isfinite():
                return
            loss.backward()
            nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

    def forward(self, inputs: dict[str, Any]) -> Tensor:
        with torch.autocast(self._setting.device, torch.bfloat16, self._setting.autocast):
            return tensors_in(self.model(**inputs))[0].float()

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
        test: Examples = self._corpus.test[: self._setting.tested or task.tested]
        self.model.eval()
        total = 0.0
        for first in range(0, len(test), _TEST_BATCH):
            inputs, wanted = self._pose(test[first : first + _TEST_BATCH], random)
            total += len(wanted) * task.score(self.forward(inputs), wanted).item()
        return total / len(test)


def _rounded(value: float, digits: int = 3) -> float:
    return float(f"{value:.{digits}g}")


def _finite(value: float, digits: int = 3) -> float | None:
    return _rounded(value, digits) if math.isfinite(value) else None
