"""Runs one study on one core or a GPU, and keeps each finished run in results/ for tables.py.

    python studies/recipes/run.py vit --data /usr/share/datasets/fashion-mnist

The same command resumes. It also repeats any run whose starting values a recipe now gives
otherwise.
"""

from __future__ import annotations

import argparse
import dataclasses
import io
import itertools
import sys
from base64 import b64encode
from collections.abc import Sequence
from pathlib import Path

import filelock
import records
import torch
from arms import ARMS
from catalogue import STUDIES, Study
from PIL import Image
from trial import Trial

import dyt
from dyt.bench.results import processor_name
from dyt.data.discovery import DataError


def run_study(study: Study, data: Path, path: Path, seeds: Sequence[int]) -> None:
    setting, corpus = study.setting, study.setting.read(data)
    sizes = ("width", "depth", "batch", "steps", "rate")
    common = {"data": corpus.digest(), **{name: getattr(setting, name) for name in sizes}}
    header, earlier = records.read(path) if path.exists() else ({"setting": common}, [])
    if header.get("setting") != common:
        raise DataError(
            f"{path} holds runs with {header.get('setting')}, and these would have {common}; "
            "pass another folder as --results"
        )
    processor = processor_name() if setting.device == "cpu" else torch.cuda.get_device_name()
    header |= {"processor": processor, "torch": torch.__version__, "dyt": dyt.__version__}
    runs = {records.key(run): run for run in earlier}

    wanted = list(itertools.product(study.runs(), seeds))
    for count, ((arm, factor), seed) in enumerate(wanted, 1):
        rate = setting.rate * factor
        trial = Trial(dataclasses.replace(setting, rate=rate), corpus, ARMS[arm], seed)
        run = runs.get((arm, factor, seed))
        if run is None or not records.same_start(run["start"], trial.start()):
            run = {"arm": arm, "rate_factor": factor, "seed": seed, "start": trial.start()}
            run |= trial.run()
            with torch.no_grad():
                if (samples := setting.task.samples(trial.model)) is not None:
                    run["samples"] = _png(samples)
            runs[records.key(run)] = run
            records.write(path, header, sorted(runs.values(), key=records.key))
        outcome = f"{setting.task.measure} {run['score']} in {run['seconds']} s"
        print(f"{count}/{len(wanted)} {arm}, rate {rate:g}, seed {seed}: {outcome}", flush=True)


def _png(pictures: torch.Tensor) -> str:
    strip = torch.cat(list(pictures[:, 0]), dim=1).nan_to_num().clamp(-1, 1)
    file = io.BytesIO()
    Image.fromarray((127.5 * (strip + 1)).round().byte().numpy()).save(file, "PNG")
    return b64encode(file.getvalue()).decode()


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive whole number, got {text!r}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument(
        "--data", type=Path, required=True, help="see docs/measurements/training.md"
    )
    parser.add_argument("--results", type=Path, default=records.FOLDER, metavar="FOLDER")
    parser.add_argument("--seeds", type=_positive, nargs="+")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    sizes = ("width", "depth", "steps")
    for name in sizes:
        parser.add_argument(f"--{name}", type=_positive, help="in place of the study's own")
    arguments = parser.parse_args()
    if arguments.width and arguments.width % 8:
        parser.error("--width must be a multiple of 8")

    torch.set_num_threads(1)
    if arguments.device == "cuda":
        torch.set_float32_matmul_precision("high")
    study = STUDIES[arguments.study]
    changes = {name: value for name in (*sizes, "device") if (value := getattr(arguments, name))}
    study = dataclasses.replace(study, setting=dataclasses.replace(study.setting, **changes))
    path = arguments.results / f"{arguments.study}.jsonl"
    try:
        arguments.results.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_suffix(".lock"), blocking=False):
            run_study(study, arguments.data, path, arguments.seeds or study.seeds)
    except filelock.Timeout:
        sys.exit(f"error: another process is writing {path}")
    except (DataError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("interrupted; the same command resumes the study")


if __name__ == "__main__":
    main()
