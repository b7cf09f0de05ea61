"""Checks that `auto` behaves alike at every width and depth, over the first steps of training.

    python studies/recipes/scaling.py --text FILE --pictures FOLDER

Each layer is measured on one batch, before and after. The same command resumes.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import math
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import architectures
import records
import torch
from arms import ARMS
from corpora import Corpus, fashion_mnist, text
from tasks import Classifying, NextByte
from torch import Tensor, nn
from trial import Setting, Trial

import dyt
from dyt.data.files import DataError

Reader = Callable[[Path], Corpus]

FILE = "scaling.jsonl"
STEPS = 24
WIDTHS = [(width, 1) for width in (128, 512, 1024, 4096)]
DEPTHS = [(128, depth) for depth in (2, 6, 16, 48)]
MODELS = {
    "LLaMA, untied": (text, NextByte(), architectures.llama, 2),
    "GPT-2, tied": (text, NextByte(), architectures.gpt2, 2),
    "ViT": (fashion_mnist, Classifying("x"), architectures.vit, 8),
}


def _signals(trial: Trial, layers: list[nn.Module]) -> dict[nn.Module, tuple[Tensor, Tensor]]:
    """Each layer's input and output on the first batch."""
    seen = {}

    def keep(layer: nn.Module, args: tuple[Tensor], y: Tensor) -> None:
        seen[layer] = args[0].float(), y.float()

    with contextlib.ExitStack() as hooks, torch.no_grad():
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(keep))
        trial.forward(trial.example())
    return seen


def _rms(values: Tensor) -> float:
    return float(f"{values.square().mean().sqrt():.3g}")


def measure(trial: Trial) -> records.Record:
    """A value for each layer, in the order in which they run."""
    started = time.process_time()
    layers: list[nn.Module] = [m for m in trial.model.modules() if isinstance(m, dyt.DyT)]
    before = _signals(trial, layers)
    losses = list(trial.steps())
    after = _signals(trial, layers)
    arguments = [m.alpha.detach() * x for m, (x, _) in after.items() if isinstance(m, dyt.DyT)]
    return {
        "level": [_rms(u) for u in arguments],
        "saturated": [round((u.abs() > 2).float().mean().item(), 4) for u in arguments],
        "update": [_rms((after[m][1] - y) / _rms(y)) for m, (_, y) in before.items()],
        "losses": [round(loss, 3) for loss in losses],
        "seconds": round(time.process_time() - started),
    }


def run_study(corpora: dict[Reader, Corpus], path: Path, sizes: Sequence[tuple[int, int]]) -> None:
    header = {"steps": STEPS, "data": [corpus.digest() for corpus in corpora.values()]}
    stored, earlier = records.read(path) if path.exists() else (header, [])
    if stored | header != stored:
        raise DataError(f"{path} holds runs on other data; pass another folder as --results")
    runs = {(run["model"], run["width"], run["depth"]): run for run in earlier}
    for (width, depth), model in itertools.product(sizes, MODELS):
        key, (read, task, build, batch) = (model, width, depth), MODELS[model]
        # Under Adam the best rate falls as 1 / width.
        setting = Setting(read, task, build, batch, STEPS, 0.512 / width, width, depth)
        trial = Trial(setting, corpora[read], ARMS["auto"], seed=1)
        if key not in runs or not records.same_start(runs[key]["start"], trial.start()):
            run = {"model": model, "width": width, "depth": depth, "start": trial.start()}
            runs[key] = run | measure(trial)
            records.write(path, header, [runs[each] for each in sorted(runs)])
        del trial  # The widest takes gigabytes.
        print(f"{model}, {width} x {depth}: loss {runs[key]['losses'][-1]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--text", type=Path, required=True, metavar="FILE")
    parser.add_argument("--pictures", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--results", type=Path, default=records.FOLDER, metavar="FOLDER")
    parser.add_argument("--largest", type=float, default=math.inf, help="of width x depth")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    try:
        arguments.results.mkdir(parents=True, exist_ok=True)
        corpora = {text: text(arguments.text), fashion_mnist: fashion_mnist(arguments.pictures)}
        sizes = [size for size in DEPTHS + WIDTHS if math.prod(size) <= arguments.largest]
        run_study(corpora, arguments.results / FILE, sizes)
    except (DataError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("interrupted; the same command resumes the study")


if __name__ == "__main__":
    main()
