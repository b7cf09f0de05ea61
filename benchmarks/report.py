"""Rewrites the tables of timings in docs/measurements, and the chart, from benchmarks/results.

gpu.json there is a copy of the file that `make gpu-check` leaves in build/gpu/bench.json.
"""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from dyt.bench.results import FORMAT_VERSION, format_speedup, format_time
from dyt.common.files import replacing, write_text
from dyt.common.tables import Table, with_blocks
from dyt.common.timing import Estimate

ROOT = Path(__file__).parent.parent
CHART = ROOT / "docs/images/speed.png"
MODELS = {
    "llama": "LLaMA-7B, 2 blocks",
    "vit": "ViT-B/16",
    "convnext": "ConvNeXt-T",
    "decoding": "SmolLM2-135M",
}
DTYPES = ("float32", "bfloat16")
# Layers in a row in one graph, as in MiniLM, so that the cost of starting a run is shared.
ONNX_DEPTH = 12
Json = dict[str, Any]


def load(name: str) -> Json:
    result: Json = json.loads((ROOT / f"benchmarks/results/{name}.json").read_bytes())
    if (version := result["format_version"]) != FORMAT_VERSION:
        raise SystemExit(f"{name}.json has format version {version}, not {FORMAT_VERSION}")
    return result


def rows_of(name: str, **wanted: object) -> list[Json]:
    return [row for row in load(name)["rows"] if wanted.items() <= row.items()]


def time(estimate: Json, unit: float = 1) -> str:
    return format_time(Estimate(**estimate), unit)


def timings(
    rows: list[Json], label: str, times: Sequence[str], speedups: dict[str, str], unit: float = 1
) -> Table:
    """A line a row, named by the template `label`. `speedups` maps a name to its heading."""
    return Table(
        ["case", *times, *speedups.values()],
        [
            [
                label.format(**row).replace(" x ", "x"),
                *(time(row["microseconds"][name], unit) for name in times),
                *(format_speedup(Estimate(**row["speedups"][name])) for name in speedups),
            ]
            for row in rows
        ],
    )


def on_small_pages(row: Json, peer: str) -> float:
    """The speed-up without huge pages. Only the largest shape asks for them, and ran both ways."""
    times, speedups = row["microseconds"], row["speedups"]
    if f"{peer}, small pages" not in speedups and "dyt, small pages" in times:
        return float(times[peer]["median"] / times["dyt, small pages"]["median"])
    return float(speedups.get(f"{peer}, small pages", speedups[peer])["median"])


def mean_and_range(ratios: list[float]) -> str:
    return f"{geometric_mean(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"


def summary() -> Table:
    def line(label: str, rows: list[Json], peer: str) -> list[str]:
        huge = [row["speedups"][peer]["median"] for row in rows]
        return [label, *map(mean_and_range, (huge, [on_small_pages(row, peer) for row in rows]))]

    forward, images = (rows_of("layer", suite=name) for name in ("forward", "channels first"))
    large = [row for row in forward if not row["case"].startswith("1 x")]
    training = rows_of("layer", suite="forward + backward")

    def with_huge_pages(label: str, rows: list[Json], peer: str) -> list[str]:
        return [label, mean_and_range([row["speedups"][peer]["median"] for row in rows]), ""]

    return Table(
        ["speed-up of dyt", "with huge pages", "without"],
        [
            line("forward, over the fastest norm", forward, "fastest norm"),
            line("with backward", training, "fastest norm"),
            with_huge_pages(
                "the same, by the node in Python", training, "fastest norm, Python node"
            ),
            line("forward from 197 rows, over the four-line DyT", large, "four-line"),
            with_huge_pages("the same, for that module adopted", large, "four-line, adopted"),
            line("over the four-line DyT, compiled", large, "compiled four-line"),
            line("ConvNeXt's shapes, over timm's `LayerNorm2d`", images, "LayerNorm2d"),
            line(
                "`add_dyt`, over an add and dyt", rows_of("layer", suite="add_dyt"), "add, then dyt"
            ),
        ],
    )


def core() -> Table:
    result = load("core")
    times, kinds = result["microseconds"], ("memcpy", "rms_norm", "forward", "backward")
    found = (re.fullmatch(rf"({result['backend']}/(\w+)/((\d+)x\d+)/1)/memcpy", n) for n in times)
    cases = sorted(filter(None, found), key=lambda case: (case[2] != "float32", int(case[4])))
    return Table(
        ["case", "`memcpy`", "tuned RMSNorm", *kinds[2:]],
        [
            [f"{case[3]}, {case[2]}", *(time(times[f"{case[1]}/{kind}"]) for kind in kinds)]
            for case in cases
            if case[3] in ("197x768", "16384x4096")
        ],
    )


def backends() -> Table:
    times, kinds = load("core")["microseconds"], ("forward", "backward")
    return Table(
        ["back end", *kinds],
        [
            [name, *(time(times[f"{name}/float32/197x768/1/{kind}"]) for kind in kinds)]
            for name in dict.fromkeys(key.partition("/")[0] for key in times)
        ],
    )


def pages() -> dict[str, dict[str, Table]]:
    """By page, the table for each of its blocks."""
    models = [row | {"suite": label} for name, label in MODELS.items() for row in rows_of(name)]
    modules = [row for row in rows_of("gpu") if row["suite"] in ("forward", "forward + backward")]
    folds = [row for part in ("layer", "models", "onnx") for row in rows_of(f"fold-{part}")]
    over_standard = {"standard": "speed-up over standard", "norm": "over the norm"}
    return {
        "speed": {
            "summary": summary(),
            "forward": timings(
                rows_of("layer", suite="forward", dtype="float32", threads=1),
                "{case}",
                ["dyt", "LayerNorm", "ONNX Runtime"],
                {},
            ),
            "avx2": timings(
                rows_of("avx2"), "{case}, {dtype}, {suite}", ["dyt"], {"fastest norm": "speed-up"}
            ),
            "host": timings(
                rows_of("layer", suite="host", threads=1),
                "{case}",
                ["dyt", "dyt, Python node", "LayerNorm", "RMSNorm"],
                {},
            ),
            "core": core(),
            "back ends": backends(),
            "models": timings(
                models,
                "{suite}, {case}",
                [],
                {"dyt": "over the norms", "dyt, over no layer": "over no layer"},
            ),
        },
        "gpu": {
            "kernels": timings(
                rows_of("gpu", suite="kernels"), "{case}", ["copy", "forward", "backward"], {}
            ),
            "module": timings(
                modules,
                "{case}, {suite}",
                ["dyt", "RMSNorm", "four-line", "Liger"],
                {"best peer": "speed-up over the best peer"},
            ),
            "llama": timings(
                rows_of("gpu", suite="LLaMA-7B"),
                "{case}",
                ["dyt", "four-line", "no layer"],
                {"unfused RMSNorm": "speed-up over unfused RMSNorm", "fastest norm": "over fused"},
                1000,
            ),
        },
        "onnx": {
            "layer": timings(
                rows_of("onnx_operators", threads=1),
                "{suite}, {case}",
                ["fused"],
                over_standard,
                ONNX_DEPTH,
            ),
            "model": timings(
                rows_of("onnx_model", threads=2), "{case}", ["fused", "norm"], over_standard, 1000
            ),
        },
        "engines": {
            "ggml": timings(
                rows_of("ggml", suite="layer"),
                "{case}, threads: {threads}",
                ["dyt", "norm"],
                {"norm": "speed-up"},
            ),
            "tokens": timings(
                rows_of("ggml", suite="token"),
                "{case}, threads: {threads}",
                ["dyt", "norm"],
                {"norm": "speed-up"},
                1000,
            ),
            "int8": timings(
                rows_of("int8"),
                "{case}",
                ["dyt"],
                {"memcpy": "speed-up over `memcpy`", "norm": "over the norm"},
            ),
        },
        "folding": {
            "gain": timings(
                folds, "{suite}, {case}", [], {"folded": "speed-up", "control": "control"}
            )
        },
    }


def rewritten(page: str, tables: dict[str, Table]) -> str:
    return with_blocks(page, {name: table.markdown() for name, table in tables.items()})


def draw_chart() -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, dtype in zip(figure.subplots(1, 2, sharey=True), DTYPES, strict=True):
        rows = rows_of("layer", suite="forward", dtype=dtype, threads=1)
        for offset, label, colour in (
            (-0.27, "dyt", "#1f6fb4"),
            (0, "fastest norm", "#8c8c8c"),
            (0.27, "four-line", "#e08a3c"),
        ):
            heights = [row["speedups"].get(label, {"median": 1})["median"] for row in rows]
            bars = axes.bar(
                [i + offset for i in range(len(rows))], heights, 0.27, color=colour, label=label
            )
            if label != "dyt":
                axes.bar_label(bars, fmt="%.1f", fontsize=8)
        axes.set_xticks(range(len(rows)), [row["case"] for row in rows], fontsize=8)
        axes.set_title(f"forward, {dtype}, one thread", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("time, relative to dyt (lower is better)")
    figure.axes[0].legend(frameon=False, loc="upper left")
    with replacing(CHART) as draft:
        figure.savefig(draft, dpi=110)


def main() -> None:
    for name, tables in pages().items():
        page = ROOT / f"docs/measurements/{name}.md"
        write_text(page, rewritten(page.read_text("utf-8"), tables))
    draw_chart()


if __name__ == "__main__":
    main()
