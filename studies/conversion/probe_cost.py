"""Times `dyt.probe` beside plain forward passes over the same batches, in turns."""

import argparse
import itertools
import statistics
import time
from pathlib import Path

import torch

import dyt
from dyt.data.example import DataOptions
from dyt.hub.checkpoint import source_named
from dyt.hub.opening import UserData, open_model
from dyt.model.runner import Runner


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    data = DataOptions(arguments.data)
    subject = open_model(source_named(arguments.model), data, "cpu", copies=1.3)
    dataset = UserData(subject.task, data).dataset

    for count in arguments.batches:
        batches = [batch.inputs for batch in itertools.islice(dataset.everything(), count)]
        dyt.probe(subject.model, batches[:1])  # to warm up
        times: dict[str, list[float]] = {"forward": [], "probe": []}
        for _ in range(arguments.rounds):
            start = time.perf_counter()
            with torch.no_grad():
                for batch in batches:
                    Runner(subject.model).run(batch)
            middle = time.perf_counter()
            dyt.probe(subject.model, batches)
            times["forward"].append(middle - start)
            times["probe"].append(time.perf_counter() - middle)
        medians = {name: statistics.median(values) for name, values in times.items()}
        spreads = (
            f"{n} {medians[n]:.2f} s ({min(t):.2f} to {max(t):.2f})" for n, t in times.items()
        )
        ratio = medians["probe"] / medians["forward"]
        print(f"{len(batches)} batches: {', '.join(spreads)}; ratio {ratio:.2f}")


if __name__ == "__main__":
    main()
