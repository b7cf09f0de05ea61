"""Converts one text model as `dyt convert` does, and records its quality against minutes.

    python studies/conversion/measure.py MODEL --minutes 30 --test WikiText=wiki.txt

The model is fitted on built-in text. It is scored on the command's own held-out text, on fresh
text of the kind that it was trained on, and on each --test file. Scoring is not counted as
training time. The result goes to results/, for table.py.
"""

from __future__ import annotations

import argparse
import itertools
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

import dyt
from dyt.bench.results import processor_name
from dyt.cli.convert.steps import Conversion
from dyt.cli.workspace import Workspace
from dyt.common.dtypes import fast_dtype
from dyt.common.files import write_json
from dyt.data.datasets import Labelled, RunningText, Texts, shuffled
from dyt.data.sampling import sample_text
from dyt.data.text_files import read_texts
from dyt.post_training.distillation import Step

VERSION = 1
_UNUSED_SEED = 2**40  # A run's seeds are its step counts.
_EXAMPLES = 256
_LINES_IN_A_PASSAGE = 8
_LONG_WINDOW = 512
# WikiText comes cut into words, with marks that no model has met in its training.
_WIKITEXT_MARKS = (
    (r" @(.)@ ", r"\1"),
    (r" ?<unk>", ""),
    (r" ([.,;:!?)]|'s)", r"\1"),
    (r"\( ", "("),
)


class Study(Conversion):
    def prepare(self, tests: dict[str, Path], marks: list[float]) -> None:
        self.sets = {"held-out": self.held_out, "training kind": self._training_kind()}
        for name, path in tests.items():
            self.sets |= self._test_sets(name, path)
        self.points: list[dict[str, Any]] = []
        self._marks, self._step = sorted(marks), Step()

    def evaluate(self, name: str, model: nn.Module) -> None:
        self.quality[name] = self._score(name, model)["held-out"]

    def after_step(self, student: nn.Module, step: Step) -> None:
        self._step = step
        if self._marks and self._marks[0] <= step.done < 1:
            self._marks = [mark for mark in self._marks if mark > step.done]
            self._score("under_way", student)

    def _score(self, stage: str, model: nn.Module) -> dict[str, Any]:
        scores = {name: self.compare(model, batches) for name, batches in self.sets.items()}
        # The test text stays out of the result.
        measures = {name: score["measures"] for name, score in scores.items()}
        step = self._step
        self.points.append(
            {"stage": stage, "done": step.done, "steps": step.steps, "sets": measures}
        )
        means = (f"{name} {s['measures'][s['measure']]['mean']}" for name, s in scores.items())
        print(stage, f"step {step.steps}:", ", ".join(means), flush=True)
        return scores

    def _training_kind(self) -> list[Labelled]:
        if isinstance(self.dataset, RunningText):
            ids = sample_text(
                self.original,
                self.subject.preprocessor,
                seconds=0,
                length=self.dataset.length,
                seed=_UNUSED_SEED,
            )
            return [Labelled({"input_ids": rows}, [""] * len(rows)) for rows in ids.split(4)]
        batches = itertools.islice(self.dataset.stream(_UNUSED_SEED), 8)
        return [Labelled(inputs, [""] * len(inputs["input_ids"])) for inputs in batches]

    def _test_sets(self, name: str, path: Path) -> dict[str, list[Labelled]]:
        lines = [line for line in read_texts([path]) if not line.startswith("= ")]
        for pattern, replacement in _WIKITEXT_MARKS:
            lines = [re.sub(pattern, replacement, line) for line in lines]
        if isinstance(self.dataset, Texts):
            sentences = [line for line in lines if len(line.split()) >= 5]
            return {name: self.dataset.labelled([s[:500] for s in shuffled(sentences)[:_EXAMPLES]])}
        assert isinstance(self.dataset, RunningText)
        starts = range(0, len(lines), _LINES_IN_A_PASSAGE)
        passages = shuffled(["\n".join(lines[i : i + _LINES_IN_A_PASSAGE]) for i in starts])
        return {
            name: self.dataset.labelled([passage[:1000] for passage in passages]),
            f"{name}, {_LONG_WINDOW} tokens": self.dataset.labelled(passages, _LONG_WINDOW, 2048),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("--minutes", type=float, required=True)
    parser.add_argument("--test", action="append", default=[], metavar="NAME=PATH")
    parser.add_argument(
        "--at", type=float, nargs="*", default=[0.25, 0.5], help="shares of the run to score at"
    )
    parser.add_argument("--results", type=Path, default=Path(__file__).with_name("results"))
    parser.add_argument("--output", type=Path, help="keep the converted model in this folder")
    arguments = parser.parse_args()
    tests = {name: Path(path) for name, _, path in (t.partition("=") for t in arguments.test)}

    with tempfile.TemporaryDirectory() as scratch:
        output = arguments.output or Path(scratch, "model")
        with Workspace(output, marker="conversion.json", overwrite=True, resumes=True) as workspace:
            study = Study(workspace, arguments.model, minutes=arguments.minutes)
            study.prepare(tests, arguments.at)
            record = study.run()

    arguments.results.mkdir(exist_ok=True)
    path = arguments.results / f"{Path(arguments.model).name}-{arguments.minutes:g}min.json"
    setting = {
        "processor": processor_name(),
        "device": record["device"],
        "threads": torch.get_num_threads(),
        "products": str(fast_dtype(study.original.device)).removeprefix("torch."),
        **{library.__name__: library.__version__ for library in (dyt, torch, transformers)},
    }
    write_json(
        path,
        {
            "version": VERSION,
            "model": arguments.model,
            "minutes": arguments.minutes,
            "setting": setting,
            "examples": {name: sum(len(b.labels) for b in bs) for name, bs in study.sets.items()},
            "points": study.points,
        },
    )
    print("wrote", path)


if __name__ == "__main__":
    main()
