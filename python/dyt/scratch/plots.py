"""dyt.plot_curves and dyt.plot_alphas. Matplotlib is imported only when one is called."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from dyt.common.tables import printable
from dyt.layer import DyT
from dyt.model.batches import Call, Example, required_inputs
from dyt.model.norms import find_norms, normalised
from dyt.model.runner import Runner
from dyt.ops.formula import SQUASHES, squash_input
from dyt.scratch.monitoring import Monitor

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLUMNS, _MOST_PANELS = 5, 20
_POINTS = 8192  # of a layer


def plot_curves(model: nn.Module, example_inputs: Example) -> Figure:
    """Plots each norm's or DyT's output against its input: the S-curves of the DyT paper.

    The output is taken before the weight and the bias, on a sample of the tokens, each in a colour.
    Of more than 20 layers, every second or third is shown. For fits, use `dyt.probe`.

    Args:
        model: A model with LayerNorms, RMSNorms or DyT layers. It is not changed.
        example_inputs: As for `dyt.convert`.

    Returns:
        A Matplotlib figure.

    Raises:
        ValueError: No such layer runs on the example.

    Examples:
        >>> import torch, dyt
        >>> block = torch.nn.TransformerEncoderLayer(16, 2, 32)
        >>> len(dyt.plot_curves(block, torch.randn(8, 4, 16)).axes)
        2
    """
    inputs = required_inputs(model, example_inputs)
    norms = {norm.module: norm for norm in find_norms(model, inputs) if norm.can_be_fitted}
    names = {m: name for name, m in model.named_modules() if m in norms or isinstance(m, DyT)}
    layers: dict[nn.Module, Any] = {module: norms.get(module, module) for module in names}
    runner = Runner(model, layers)
    points: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def see(call: Call, x: Tensor) -> None:
        rows = runner.tokens(call, x)
        rows = rows.reshape(-1, rows.shape[-1])
        picks = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
        rows = rows[picks[: max(_POINTS // rows.shape[1], 8)].to(rows.device)].float()
        points.setdefault(call[0], (rows.cpu(), _bare_output(layers[call[0]], rows).cpu()))

    runner.inspect(inputs, see)
    if not points:
        raise ValueError("no LayerNorm, RMSNorm or DyT of the model ran on example_inputs")
    figure, panels = _panels([names[layer] for layer in points])
    for layer, (x, y) in points.items():
        if axes := panels.get(names[layer]):
            tokens = torch.arange(len(x))[:, None].expand_as(x) % 10
            axes.scatter(x.flatten(), y.flatten(), 2, tokens.flatten(), cmap="tab10", linewidths=0)
    figure.supxlabel("input", size=10)
    figure.supylabel("output, before weight and bias", size=10)
    return figure


def _bare_output(layer: Any, rows: Tensor) -> Tensor:
    if isinstance(layer, DyT):
        shift = None if layer.shift is None else layer.shift.flatten()
        return SQUASHES[layer.squash](squash_input(rows, layer.alpha.flatten(), shift, False))
    return normalised(layer, rows)


def plot_alphas(monitor: Monitor, *others: Monitor) -> Figure:
    """Plots each DyT's alpha, and 1 / std of its input, over training, as the DyT paper does.

    Of more than 20 layers, every second or third is shown.

    Args:
        monitor: One that has watched a run.
        others: Those of runs to compare, such as the same model's with its norms. They are drawn
            dashed, in the panel of the layer with the same name.

    Returns:
        A Matplotlib figure.

    Raises:
        ValueError: `monitor` has no readings.

    Examples:
        >>> import torch, dyt
        >>> model = torch.nn.Sequential(dyt.DyT(4))
        >>> with dyt.Monitor(model) as monitor:
        ...     y = model(torch.randn(8, 4))
        >>> [line.get_label() for line in dyt.plot_alphas(monitor).axes[0].lines]
        ['alpha', '1 / std']
    """
    if not monitor.history:
        raise ValueError("the monitor has no readings; train the model while it is open")
    prefixes = list(dict.fromkeys(key.rpartition("/")[0] for key in monitor.metrics()))
    figure, panels = _panels([prefix.partition("/")[2] for prefix in prefixes])
    for name, axes in panels.items():
        for number, run in enumerate((monitor, *others), 1):
            for metric, label in (("alpha", "alpha"), ("inverse_std", "1 / std")):
                key = "/".join(filter(None, ("dyt", name, metric)))
                if entries := [entry for entry in run.history if key in entry]:
                    axes.plot(
                        [entry["step"] for entry in entries],
                        [abs(entry[key]) for entry in entries],
                        "-" if number == 1 else "--",
                        label=label if number == 1 else f"{label}, run {number}",
                    )
        axes.set_yscale("log")
    figure.axes[0].legend(fontsize=7)
    figure.supxlabel("step", size=10)
    return figure


def _panels(names: Sequence[str]) -> tuple[Figure, dict[str, Any]]:
    from matplotlib.figure import Figure

    names = names[:: math.ceil(len(names) / _MOST_PANELS)]
    columns = min(len(names), _COLUMNS)
    rows = math.ceil(len(names) / columns)
    figure = Figure(figsize=(2.5 * columns + 0.5, 2.2 * rows + 0.5), layout="constrained")
    panels = {name: figure.add_subplot(rows, columns, place) for place, name in enumerate(names, 1)}
    for name, axes in panels.items():
        axes.set_title(printable(name[-40:]), size=8, parse_math=False)
        axes.tick_params(which="both", labelsize=7)
    return figure, panels
