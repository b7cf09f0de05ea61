"""Interleaved timing, with medians and their uncertainty."""

import gc
import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

Job = Callable[[], object]
Clock = Callable[[], float]

_BATCH_SECONDS = 0.01


@dataclass(frozen=True)
class Estimate:
    """A median, and an interval around it."""

    median: float
    low: float
    high: float


def quartiles(samples: Sequence[float]) -> Estimate:
    if len(samples) == 1:
        return Estimate(samples[0], samples[0], samples[0])
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    return Estimate(median, low, high)


def speedup(slow: Sequence[float], fast: Sequence[float]) -> Estimate:
    """The median ratio within a round, and its 95% interval by the sign test.

    Pairing by round cancels slow changes in the machine. The interval assumes no distribution,
    and needs six rounds to reach 95%.
    """
    ratios = sorted(a / b for a, b in zip(slow, fast, strict=True))
    count, dropped = len(ratios), 0
    while sum(math.comb(count, k) for k in range(dropped + 2)) <= 0.025 * 2**count:
        dropped += 1
    return Estimate(statistics.median(ratios), ratios[dropped], ratios[-1 - dropped])


def clock_for(device: torch.device) -> Clock:
    """A clock that first waits for whatever is queued on the device."""

    def clock() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    return clock


def _seconds(job: Job, calls: int, clock: Clock) -> float:
    start = clock()
    for _ in range(calls):
        job()
    return (clock() - start) / calls


def interleave(
    jobs: Mapping[str, Job],
    rounds: int,
    clock: Clock = time.perf_counter,
    seconds: float = math.inf,
) -> dict[str, list[float]]:
    """Seconds a call for each job in each round. The order changes from round to round.

    No round starts after `seconds`. If the warm-up takes that long, it counts as the only round.
    """
    deadline = clock() + seconds
    warm_up = {name: [_seconds(job, 1, clock)] for name, job in jobs.items()}
    if clock() > deadline:
        return warm_up
    calls = {}
    for name, job in jobs.items():
        once = _seconds(job, 1, clock)
        if once < _BATCH_SECONDS / 10:
            once = _seconds(job, 10, clock)
        calls[name] = max(1, round(_BATCH_SECONDS / max(once, 1e-7)))

    samples: dict[str, list[float]] = {name: [] for name in jobs}
    order = random.Random(0)
    collecting = gc.isenabled()
    gc.disable()
    try:
        for _ in range(rounds):
            for name in order.sample(list(jobs), len(jobs)):
                if calls[name] > 1:
                    jobs[name]()  # brings its data back into the cache
                samples[name].append(_seconds(jobs[name], calls[name], clock))
            if clock() > deadline:
                break
    finally:
        if collecting:
            gc.enable()
    return samples
