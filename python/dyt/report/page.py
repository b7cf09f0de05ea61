"""Writes a probe's folder: JSON, figures, and one HTML page that needs none of them."""

from __future__ import annotations

import base64
from collections.abc import Callable
from importlib import resources
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

from dyt.common.tables import printable
from dyt.post_training.probe_table import probe_table
from dyt.post_training.probing import Probe
from dyt.report import figures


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

    (folder / "norms").mkdir()
    sections = []
    for index, norm in enumerate(probe, 1):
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
    page = environment.from_string(source).render(
        model=model,
        data=data,
        table=probe_table(probe),
        overview=save("s-curves.png", figures.overview_figure(probe, model)),
        depth=save("depth.png", figures.depth_figure(probe, model)),
        sections=sections,
    )
    (folder / "report.html").write_text(page, "utf-8")
