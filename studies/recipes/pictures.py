"""Draws the pictures of docs/measurements/training.md."""

from __future__ import annotations

import io
from base64 import b64decode
from pathlib import Path

import numpy as np
from catalogue import FAMILIES
from corpora import WINDOW
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter
from outcomes import Outcome
from PIL import Image

from dyt.report.figures import png

_RIVALS = {"norm": "#444444", "published": "#d9731a", "auto": "#1f6fc4"}


def draw(outcomes: dict[str, Outcome], folder: Path) -> None:
    figures = {
        "training-curves": _losses(outcomes),
        "alpha-and-std": _alphas(outcomes),
        "long-run": _gap(outcomes["long"]),
        "dit-samples": _samples(outcomes["dit"]),
    }
    folder.mkdir(exist_ok=True)
    for name, figure in figures.items():
        (folder / f"{name}.png").write_bytes(png(figure))


def _steps(outcome: Outcome, count: int) -> np.ndarray:
    return np.linspace(0, outcome.header["setting"]["steps"], count, endpoint=False)


def _logarithmic(axes: Axes) -> None:
    axes.set_yscale("log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.tick_params(labelsize=7)


def _losses(outcomes: dict[str, Outcome]) -> Figure:
    figure = Figure(figsize=(12, 5.6), layout="constrained")
    *panels, key = figure.subplots(2, 4).flat
    shown = (outcomes[name] for name in FAMILIES)
    for axes, outcome in zip(panels, shown, strict=True):
        for (label, colour), group in zip(_RIVALS.items(), outcome.rivals(), strict=True):
            for number, run in enumerate(group.runs):
                losses = np.array(run["losses"], dtype=float)
                steps = _steps(outcome, 2 * len(losses))[1::2]  # the middle of each stretch
                axes.plot(steps, losses, color=colour, lw=1, label=None if number else label)
        axes.set(title=outcome.study.title, xlabel="step", ylabel="training loss")
        _logarithmic(axes)
    key.axis("off")
    key.legend(*panels[0].get_legend_handles_labels(), loc="center", title="one line a seed")
    return figure


def _alphas(outcomes: dict[str, Outcome]) -> Figure:
    """The first seed, at the first layer, one in the middle and the last."""
    cases = [("vit", "vision"), ("vit", "auto"), ("llama", "llm"), ("llama", "auto")]
    figure = Figure(figsize=(12, 6.4), layout="constrained")
    grid = figure.subplots(3, len(cases), sharex="col")
    for column, (name, arm) in zip(grid.T, cases, strict=True):
        outcome = outcomes[name]
        readings = outcome.group(arm).runs[0]["layers"]
        layers = [key.removesuffix("/alpha") for key in readings if key.endswith("/alpha")]
        chosen = layers[0], layers[len(layers) // 2], layers[-1]
        for axes, layer in zip(column, chosen, strict=True):
            for key, label in (("alpha", "|alpha|"), ("inverse_std", "1/std")):
                values = np.abs(np.array(readings[f"{layer}/{key}"], dtype=float))
                axes.plot(_steps(outcome, len(values)), values, label=label)
            axes.set_title(f"{outcome.study.title}, {arm}\n{layer.removeprefix('dyt/')}", size=9)
            _logarithmic(axes)
        column[-1].set_xlabel("step")
    grid[0, 0].legend()
    return figure


def _gap(outcome: Outcome) -> Figure:
    figure = Figure(figsize=(6, 3), layout="constrained")
    axes, control = figure.subplots(), outcome.study.arms[1]
    losses = {run["arm"]: np.array(run["losses"], dtype=float) for run in outcome.runs}
    steps = _steps(outcome, 2 * len(losses[control]))[1::2]
    for arm in (arm for arm in losses if arm != control):
        tokens = steps * outcome.header["setting"]["batch"] * WINDOW / 1e6
        axes.plot(tokens, losses[arm] - losses[control], "o-", ms=3, label=arm)
    axes.axhline(0, color=_RIVALS["norm"], lw=1)
    axes.set(xlabel="millions of bytes", ylabel="training loss above the control's")
    axes.legend()
    return figure


def _samples(outcome: Outcome) -> Figure:
    figure = Figure(figsize=(7.5, 2.5), layout="constrained")
    for axes, label, group in zip(figure.subplots(3), _RIVALS, outcome.rivals(), strict=True):
        strip = Image.open(io.BytesIO(b64decode(group.runs[0]["samples"])))
        axes.imshow(np.asarray(strip), cmap="gray", vmin=0, vmax=255)
        axes.set(xticks=[], yticks=[])
        axes.set_ylabel(label, rotation=0, ha="right", va="center")
    return figure
