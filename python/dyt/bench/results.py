"""One comparison's result, as a table and as JSON."""

import contextlib
import platform
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from dyt.common.tables import Table
from dyt.common.timing import Clock, Estimate, Job, interleave, quartiles, speedup
from dyt.ops.dispatch import backend

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Row:
    suite: str
    case: str
    dtype: str
    threads: int
    microseconds: dict[str, Estimate]  # with quartiles
    speedups: dict[str, Estimate]  # with 95% intervals

    def table(self, speedups: str = "speed-up") -> Table:
        cells = {name: [format_time(time), ""] for name, time in self.microseconds.items()}
        for name, ratio in self.speedups.items():
            cells.setdefault(name, ["", ""])[1] = format_speedup(ratio)
        title = f"{self.suite}, {self.case}, {self.dtype}, threads: {self.threads}"
        return Table([title, "µs", speedups], [[name, *rest] for name, rest in cells.items()])


def format_time(time: Estimate, unit: float = 1) -> str:
    """The median, and half the range between the quartiles."""
    median, spread = time.median / unit, 50 * (time.high - time.low) / time.median
    return f"{median:,.{1 if median < 100 else 0}f} ±{spread:.0f}%"


def format_speedup(ratio: Estimate) -> str:
    """The median and its interval. A dagger marks one that is within the noise."""
    noise = "†" if ratio.low <= 1 <= ratio.high else ""
    return f"{ratio.median:.2f}{noise} ({ratio.low:.2f}-{ratio.high:.2f})"


def _settle_allocator() -> None:
    """Put glibc's malloc in the state of a long-running program.

    Until it has freed a block near its 32 MiB limit it keeps giving pages back, and the faults
    that follow would count against whichever job they happened to hit.
    """
    torch.empty(31 << 20, dtype=torch.uint8)


def compare(
    suite: str,
    case: str,
    dtype: torch.dtype,
    jobs: Mapping[str, Job],
    speedups: Mapping[str, tuple[str, Sequence[str]]],
    rounds: int,
    clock: Clock = time.perf_counter,
) -> Row:
    """Time the jobs. Each speed-up is that of one job over the fastest of others, if they ran."""
    _settle_allocator()
    samples = interleave(jobs, rounds, clock)
    ratios = {}
    for label, (ours, peers) in speedups.items():
        present = [samples[peer] for peer in peers if peer in samples]
        if present and ours in samples:
            ratios[label] = speedup(min(present, key=statistics.median), samples[ours])
    times = {name: quartiles([1e6 * s for s in seconds]) for name, seconds in samples.items()}
    return Row(
        suite, case, str(dtype).removeprefix("torch."), torch.get_num_threads(), times, ratios
    )


@contextlib.contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def processor_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def as_json(rows: Sequence[Row]) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "processor": processor_name(),
        "backend": backend(),
        "torch": torch.__version__,
        "rows": [asdict(row) for row in rows],
    }
