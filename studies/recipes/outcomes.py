"""A study's runs, grouped by arm and rate."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass
from pathlib import Path

import records
from catalogue import STUDIES, Study

from dyt.model.measuring import COLLAPSED_SHARE


@dataclass(frozen=True)
class Group:
    """The seeds of one arm at one rate. A run that overflowed has the score NaN."""

    runs: list[records.Record]

    @property
    def scores(self) -> list[float]:
        return [math.nan if run["score"] is None else run["score"] for run in self.runs]

    @property
    def mean(self) -> float:
        return statistics.fmean(self.scores)

    @property
    def deviation(self) -> float:
        is_known = len(self.runs) > 1 and math.isfinite(self.mean)
        return statistics.stdev(self.scores) if is_known else math.nan

    @property
    def overflowed(self) -> int:
        return sum(run["score"] is None for run in self.runs)

    @property
    def saturated(self) -> int:
        """How many of the other runs ended with most of their last layer's input saturated."""
        return sum(
            run["score"] is not None and (_last_saturation(run) or 0) > COLLAPSED_SHARE
            for run in self.runs
        )


def _last_saturation(run: records.Record) -> float | None:
    shares = [values for key, values in run["layers"].items() if key.endswith("/saturated")]
    return shares[-1][-1] if shares else None


@dataclass(frozen=True)
class Outcome:
    study: Study
    header: records.Record
    runs: list[records.Record]

    def group(self, arm: str, factor: float = 1.0) -> Group:
        found = [run for run in self.runs if (run["arm"], run["rate_factor"]) == (arm, factor)]
        if not found:
            raise ValueError(f"{self.study.title} has no run of {arm!r} yet; finish its study")
        return Group(found)

    def rivals(self) -> list[Group]:
        """The norm, the published recipe and auto."""
        return [self.group(arm) for arm in self.study.arms[:3]]


def load(folder: Path) -> dict[str, Outcome]:
    return {
        name: Outcome(study, *records.read(folder / f"{name}.jsonl"))
        for name, study in STUDIES.items()
    }
