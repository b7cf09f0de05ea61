"""Draws the curves. Figures are made without pyplot, so no window or global state is involved."""

from __future__ import annotations

import io
import math
import warnings
from collections.abc import Callable
from typing import Any

import matplotlib
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dyt.common.tables import printable
from dyt.report.probe_results import NormCurve, Probe

TokenName = Callable[[int], str]

_COLOURS = matplotlib.color_sequences["tab10"]
_NAMED_TOKENS = 6
_MAX_PANELS = 100
_GREY = "#b8bcc4"
_X_LABEL, _Y_LABEL = "input", "output, before weight and bias"


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The page has the tokens as text.
        figure.savefig(buffer, format="png", dpi=90)
    return buffer.getvalue()


def token_labels(norm: NormCurve, token_name: TokenName | None) -> list[str]:
    """For the first tokens of the sample, which are the ones that the figure names."""
    pairs = zip(norm.sample.token_ids, norm.sample.positions, strict=True)
    return [
        f"position {at}" if token is None or token_name is None else f"{token_name(token)} at {at}"
        for token, at in list(pairs)[:_NAMED_TOKENS]
    ]


def overview_figure(probe: Probe, title: str) -> Figure:
    """Each norm's output against its input; of a very deep model, every second or third norm."""
    norms = probe.norms[:: math.ceil(len(probe) / _MAX_PANELS)]
    columns = min(len(norms), 5)
    rows = math.ceil(len(norms) / columns)
    width, height = 2.6 * columns + 0.7, 2.3 * rows + 1.2
    figure = Figure(figsize=(width, height))
    grid = figure.add_gridspec(
        rows, columns, left=0.7 / width, right=1 - 0.15 / width, bottom=0.6 / height,
        top=1 - 0.85 / height, hspace=0.42, wspace=0.22,
    )  # fmt: skip
    for place, norm in enumerate(norms):
        axes = figure.add_subplot(grid[divmod(place, columns)])
        _by_token(axes, norm, _peak(norm), [])
        name = _plain(norm.name if len(norm.name) <= 42 else "…" + norm.name[-41:])
        fit = norm.fits["tanh"]
        axes.set_title(f"{name}\nalpha {fit.alpha:.3g}, error {fit.error:.1%}", fontsize=7.5)
    heading = f"{_plain(title)}: each token is a colour, and the black curve is the fitted tanh"
    figure.suptitle(heading if columns > 3 else _plain(title), y=1 - 0.1 / height, fontsize=12)
    figure.supxlabel(_X_LABEL, y=0.1 / height, fontsize=10)
    figure.supylabel(_Y_LABEL, x=0.1 / width, fontsize=10 if rows > 1 else 8)
    return figure


def norm_figure(norm: NormCurve, token_name: TokenName | None = None) -> Figure:
    figure = Figure(figsize=(12.5, 3.9))
    figure.subplots_adjust(left=0.055, right=0.99, bottom=0.125, top=0.84, wspace=0.13)
    tokens, channels, middle = figure.subplots(1, 3)
    _by_token(tokens, norm, _peak(norm), token_labels(norm, token_name))
    _by_channel(channels, norm)
    _by_token(middle, norm, min(_peak(norm), 5 * norm.sigma["median"]) or 1, [])
    for axes, view in (
        (tokens, "by token"),
        (channels, "by channel"),
        (middle, "the middle, by token"),
    ):
        axes.set_title(view, fontsize=10)
        axes.set_xlabel(_X_LABEL)
    for axes in (tokens, channels):
        axes.legend(fontsize=7.5, markerscale=2.5, loc="upper left", framealpha=0.7)
    tokens.set_ylabel(_Y_LABEL)
    figure.suptitle(_plain(norm.name), fontsize=12)
    return figure


def depth_figure(probe: Probe, title: str) -> Figure:
    figure = Figure(figsize=(12.5, 3.6), layout="constrained")
    bend, errors, alphas = figure.subplots(1, 3)
    depths = range(1, len(probe) + 1)
    for role in dict.fromkeys(norm.role for norm in probe):
        points = [(d, n.fits["tanh"].bend) for d, n in enumerate(probe, 1) if n.role == role]
        bend.plot(*zip(*points, strict=True), "o-", markersize=4, label=role.replace("_", " "))
    bend.set(title="how sharply the curve bends (0 is straight)", ylim=(-0.03, 1.03))
    for axes, label, values in (
        (errors, "straight line", [norm.line_error for norm in probe]),
        (errors, "tanh", [norm.fits["tanh"].error for norm in probe]),
        (alphas, "1/std", [norm.inverse_std for norm in probe]),
        (alphas, "fitted alpha", [norm.alpha for norm in probe]),
    ):
        axes.plot(depths, values, "o-", markersize=4, label=label)
    errors.set(title="error, as a share of the variance", ylim=(0, None))
    alphas.set(title="alpha beside 1/std of the input", yscale="log")
    for axes in (bend, errors, alphas):
        axes.set_xlabel("norm, in order of execution")
        axes.locator_params(axis="x", integer=True)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(fontsize=8)
    figure.suptitle(_plain(title))
    return figure


def saturation_figure(probe: Probe, title: str) -> Figure:
    figure = Figure(figsize=(12.5, 3.6), layout="constrained")
    shares, peaks = figure.subplots(1, 2)
    layers, depths = probe.dyts.values(), range(1, len(probe.dyts) + 1)
    shares.bar(depths, [100 * layer.saturated for layer in layers])
    shares.set(title="saturated inputs, %", ylim=(0, None))
    peaks.plot(depths, [layer.peak for layer in layers], "o-", markersize=4)
    peaks.axhline(2, color=_GREY)
    peaks.set(title="the largest |alpha * x + shift|; past the line it saturates", ylim=(0, None))
    for axes in (shares, peaks):
        axes.set_xlabel("DyT, in the table's order")
        axes.locator_params(axis="x", integer=True)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(_plain(title))
    return figure


def history_figure(runs: list[list[dict[str, Any]]], measure: str, title: str) -> Figure:
    """Each run's held-out quality against steps, with its interval."""
    figure = Figure(figsize=(6.4, 3.8))
    figure.subplots_adjust(left=0.13, right=0.97, bottom=0.13, top=0.91)
    axes = figure.subplots()
    for number, run in enumerate(runs, 1):
        points = [point for point in run if point["mean"] is not None]
        steps = [point["steps"] for point in points]
        axes.plot(steps, [p["mean"] for p in points], "o-", markersize=4, label=f"run {number}")
        lows, highs = ([(p["interval"] or [p["mean"]] * 2)[i] for p in points] for i in (0, 1))
        axes.fill_between(steps, lows, highs, alpha=0.2, linewidth=0)
    axes.set(title=_plain(title), xlabel="steps", ylabel=f"held-out {measure}")
    axes.locator_params(axis="x", integer=True)
    axes.spines[["top", "right"]].set_visible(False)
    if len(runs) > 1:
        axes.legend(fontsize=8)
    return figure


def _plain(text: str) -> str:
    """Matplotlib reads what stands between dollar signs as a formula."""
    return printable(text).replace("$", r"\$")


def _peak(norm: NormCurve) -> float:
    return norm.extreme_channels[0].peak or 1


def _by_token(axes: Axes, norm: NormCurve, limit: float, labels: list[str]) -> None:
    sample = norm.sample
    for row in reversed(range(len(sample.x))):
        shown = sample.x[row].abs() <= limit
        x, y = sample.x[row][shown], sample.y[row][shown]
        named = row < len(labels)
        colour = _COLOURS[row % len(_COLOURS)] if named or not labels else _GREY
        # A label that starts with an underscore would be left out of the legend.
        label = " " + _plain(labels[row][:30]) if named else None
        if len(x):
            ends = torch.stack([x.argmin(), x.argmax()])
            axes.plot(x[ends], y[ends], color=colour, linewidth=0.5, alpha=0.5)
        axes.plot(x, y, ".", color=colour, markersize=2.5, label=label)
    _fitted_curve(axes, norm, limit)


def _by_channel(axes: Axes, norm: NormCurve) -> None:
    x, y = norm.sample.x, norm.sample.y
    axes.plot(x.flatten(), y.flatten(), ".", color=_GREY, markersize=2.5, label="other channels")
    for colour, extreme in zip(_COLOURS, norm.extreme_channels, strict=False):
        c = extreme.channel
        axes.plot(x[:, c], y[:, c], ".", color=colour, markersize=4.5, label=f"channel {c}")
    _fitted_curve(axes, norm, _peak(norm))


def _fitted_curve(axes: Axes, norm: NormCurve, limit: float) -> None:
    fit = norm.fits["tanh"]
    x = torch.linspace(-1, 1, 301) ** 3 * limit
    y = fit.gain * torch.tanh(fit.alpha * x) + fit.offset
    axes.plot(x, y, color="black", linewidth=1.4, label="fitted tanh")
    axes.set_xlim(-1.04 * limit, 1.04 * limit)
    axes.tick_params(labelsize=7.5)
    axes.locator_params(nbins=5)
    axes.spines[["top", "right"]].set_visible(False)
