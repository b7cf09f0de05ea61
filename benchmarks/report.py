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
    "decoding": "SmolLM2-135M, decoding",
}
DTYPES = ("float32", "bfloat16")
PASSES = ("forward", "forward + backward")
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


def _at(rows: list[Json], *cases: str) -> list[Json]:
    return [row for row in rows if row["case"] in cases]


def on_small_pages(row: Json, peer: str) -> float:
    """The speed-up without huge pages. Only the largest shape asks for them, and ran both ways."""
    times, speedups = row["microseconds"], row["speedups"]
    if f"{peer}, small pages" not in speedups and "dyt, small pages" in times:
        return float(times[peer]["median"] / times["dyt, small pages"]["median"])
    return float(speedups.get(f"{peer}, small pages", speedups[peer])["median"])


def mean_and_range(ratios: list[float]) -> str:
    return f"{geometric_mean(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"


def over(rows: list[Json], peer: str) -> str:
    ratios = [row["speedups"][peer]["median"] for row in rows]
    return mean_and_range(ratios) if len(ratios) > 1 else f"{ratios[0]:.2f}"


def summary() -> Table:
    both = [rows_of("layer", suite=each) for each in PASSES]
    modulated = [rows_of("layer", suite=f"adaLN, {each}") for each in PASSES]
    one_row = [row for row in both[0] if row["case"].startswith("1 x")]
    large = [row for row in both[0] if row not in one_row]
    small_pages = ([on_small_pages(row, "fastest norm") for row in rows] for rows in both)

    def line(label: str, peer: str, *passes: list[Json]) -> list[str]:
        return [label, *(over(rows, peer) for rows in passes), *[""] * (2 - len(passes))]

    return Table(
        ["dyt over", *PASSES],
        [
            line("the fastest norm", "fastest norm", *both),
            ["the same, without huge pages", *map(mean_and_range, small_pages)],
            line("the same, on one row", "fastest norm", one_row),
            line("the same, per channel", "fastest norm, per channel", *both),
            line("adaLN, eager", "LayerNorm", *modulated),
            line("adaLN, compiled", "compiled LayerNorm", *modulated),
            line("DyT in plain torch, from 197 rows", "four-line", large),
            line("the same, by that module adopted", "four-line, adopted", large),
            line("DyT in plain torch, compiled", "compiled four-line", large),
            line("timm's `LayerNorm2d`", "LayerNorm2d", rows_of("layer", suite="channels first")),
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


def avx2() -> Table:
    forms = {
        "one alpha": ("", "fastest norm"),
        "per channel": ("", "fastest norm, per channel"),
        "adaLN": ("adaLN, ", "compiled LayerNorm"),
    }
    cases = [(form, "float32") for form in forms] + [("one alpha", "bfloat16")]
    return Table(
        ["form", *PASSES],
        [
            [
                f"{form}, {dtype}",
                *(
                    over(rows_of("avx2", suite=forms[form][0] + each, dtype=dtype), forms[form][1])
                    for each in PASSES
                ),
            ]
            for form, dtype in cases
        ],
    )


def interfaces() -> Table:
    rows = [row for row in rows_of("interfaces") if row["suite"] != "autoencoder"]
    names = list(rows[0]["speedups"])
    return Table(
        ["form", *names],
        [
            [
                "{suite}, {case}".format(**row).replace(" x ", "x"),
                *(over([row], name) if name in row["speedups"] else "" for name in names),
            ]
            for row in rows
        ],
    )


def whole_models() -> Table:
    return Table(
        ["model", "over the norms", "over no layer"],
        [
            [label, *(over(rows_of(name), peer) for peer in ("dyt", "dyt, over no layer"))]
            for name, label in MODELS.items()
        ],
    )


def pages() -> dict[str, dict[str, Table]]:
    """By page, the table for each of its blocks."""
    folds = [row for part in ("layer", "models", "onnx") for row in rows_of(f"fold-{part}")]
    folds = [row for row in folds if row["suite"].startswith("ONNX")]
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
            "avx2": avx2(),
            "interfaces": interfaces(),
            "autoencoder": timings(
                rows_of("interfaces", suite="autoencoder"),
                "{case}",
                ["own", "adopted"],
                {"own": "speed-up"},
                1000,
            ),
            "core": core(),
            "models": whole_models(),
        },
        "gpu": {
            "llama": timings(
                rows_of("gpu", suite="LLaMA-7B"),
                "{case}",
                ["dyt", "four-line", "no layer"],
                {"unfused RMSNorm": "speed-up over unfused RMSNorm", "fastest norm": "over fused"},
                1000,
            ),
        },
        "engines": {
            "layer": timings(
                _at(rows_of("onnx_operators", threads=1), "1 x 384", "197 x 768", "1024 x 4096"),
                "{suite}, {case}",
                ["fused"],
                over_standard,
                ONNX_DEPTH,
            ),
            "model": timings(
                rows_of("onnx_model", threads=2), "{case}", ["fused", "norm"], over_standard, 1000
            ),
            "ggml": timings(
                rows_of("ggml", suite="layer", threads=1),
                "{case}",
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
            "folding": timings(folds, "{suite}, {case}", [], {"folded": "speed-up"}),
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
