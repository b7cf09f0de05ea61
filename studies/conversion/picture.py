"""Draws the picture of docs/guides/carry-the-scale.md."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from dyt.report.figures import png

_FILE = Path(__file__).resolve().parents[2] / "docs/images/carrier.png"
_SLOPE_AT_0 = 1.2  # alpha times the gain


def main() -> None:
    figure = Figure(figsize=(7.5, 3.4), layout="constrained")
    axes, u = figure.subplots(), np.linspace(-0.2, 2.6, 200)
    axes.plot(u, np.tanh(u), color="#b8bcc4")
    for sigma in (1, 2, 4):
        centre = np.arccosh(np.sqrt(_SLOPE_AT_0 * sigma))
        token = centre + 0.04 * sigma * np.linspace(-1, 1, 2 * sigma + 3)
        axes.plot(token, np.tanh(token), "o-", ms=3, label=f"sigma {sigma}: slope 1/{sigma}")
        axes.vlines(centre, 0, np.tanh(centre), color="#b8bcc4", linestyles=":")
    axes.set(xlabel="alpha * (signal + offset) + shift", ylabel="tanh", ylim=(0, 1.05))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False, title="one token, with a dot for each channel")
    _FILE.write_bytes(png(figure))


if __name__ == "__main__":
    main()
