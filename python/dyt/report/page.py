"""Writes a probe's folder: JSON, figures, and one HTML page that needs none of them."""

from __future__ import annotations

import base64
from collections.abc import Callable
from importlib import resources
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

from dyt.common.tables import printable
from dyt.report import figures
from dyt.report.probe_results import Probe, probe_table, saturation_table


def write_report(
    folder: Path,
    probe: Probe,
    *,
    model: str,
    data: str,
    token_name: figures.TokenName | None = None,
    progress: Callable[[float], None] = lambda _: None,
) -> None:
    def save(name: str, figure: Figure) -> str:
        image = figures.png(figure)
        (folder / name).write_bytes(image)
        return base64.b64encode(image).decode()

    sections = []
    for index, norm in enumerate(probe, 1):
        (folder / "norms").mkdir(exist_ok=True)
        # Files are numbered: a module's name may hold any character.
        image = save(f"norms/{index:03}.png", figures.norm_figure(norm, token_name))
        tokens = figures.token_labels(norm, token_name)
        sections.append({"norm": norm, "image": image, "tokens": tokens})
        progress(index / (len(probe) + 3))

    source = resources.files("dyt.report").joinpath("page.html").read_text("utf-8")
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(str(value)),
    )
    parts: dict[str, object] = {"sections": sections, "dyts": None}
    if probe.norms:
        parts["table"] = probe_table(probe)
        parts["overview"] = save("s-curves.png", figures.overview_figure(probe, model))
        parts["depth"] = save("depth.png", figures.depth_figure(probe, model))
    if probe.dyts:
        parts["dyts"] = saturation_table(probe)
        parts["saturation"] = save("saturation.png", figures.saturation_figure(probe, model))
    page = environment.from_string(source).render(model=model, data=data, **parts)
    (folder / "report.html").write_text(page, "utf-8")
