"""Rewrite the tables and the chart of docs/measurements/speed.md from benchmarks/results."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from matplotlib.figure import Figure

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs/measurements/speed.md"
CHART = ROOT / "docs/images/speed.png"
MODELS = {
    "llama": "2 blocks of LLaMA-7B",
    "decoding": "SmolLM2-135M",
    "vit": "ViT-B/16",
    "convnext": "ConvNeXt-T",
}
NORMS = ("LayerNorm", "RMSNorm", "compiled LayerNorm", "compiled RMSNorm")
DTYPES = ("float32", "bfloat16")
Json = dict[str, Any]


def load(name: str) -> Json:
    result: Json = json.loads((ROOT / f"benchmarks/results/{name}.json").read_text())
    if result["format_version"] != 1:
        raise SystemExit(f"{name}.json has format version {result['format_version']}, not 1")
    return result


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def time(estimate: Json, unit: float = 1) -> str:
    median = estimate["median"] / unit
    spread = 50 * (estimate["high"] - estimate["low"]) / estimate["median"]
    return f"{median:,.{1 if median < 100 else 0}f} ±{spread:.0f}%"


def ratio(estimate: Json | None) -> str:
    if estimate is None:
        return ""
    noise = " †" if estimate["low"] <= 1 <= estimate["high"] else ""
    return f"{estimate['median']:.2f} ({estimate['low']:.2f}-{estimate['high']:.2f}){noise}"


def suite(name: str) -> list[Json]:
    return [row for row in load("layer")["rows"] if row["suite"] == name]


def fastest_norm(row: Json) -> str:
    return min(NORMS, key=lambda name: row["microseconds"][name]["median"])


def against_norms(name: str, others: Sequence[str]) -> str:
    return table(
        ["shape", "dtype", "threads", "dyt, µs", "fastest norm", "speed-up over it", *others],
        [
            [
                *(row[key] for key in ("case", "dtype", "threads")),
                time(row["microseconds"]["dyt"]),
                fastest_norm(row),
                ratio(row["speedups"]["fastest norm"]),
                *(
                    f"{row['speedups'][peer]['median']:.1f}" if peer in row["speedups"] else ""
                    for peer in others
                ),
            ]
            for row in suite(name)
        ],
    )


def summary() -> str:
    def line(label: str, rows: list[Json], peer: str) -> list[str]:
        ratios = [row["speedups"][peer]["median"] for row in rows]
        return [label, *(f"{pick(ratios):.2f}" for pick in (min, geometric_mean, max))]

    forward, images = suite("forward"), suite("channels first")
    large = [row for row in forward if not row["case"].startswith("1 x")]
    return table(
        ["speed-up of dyt", "lowest", "geometric mean", "highest"],
        [
            line("forward, over the fastest norm", forward, "fastest norm"),
            line("forward, over eager `nn.LayerNorm`", forward, "LayerNorm"),
            line(
                "forward + backward, over the fastest norm",
                suite("forward + backward"),
                "fastest norm",
            ),
            line("forward from 197 rows, over the four-line DyT", large, "four-line"),
            line("the same, compiled", large, "compiled four-line"),
            *(
                line(
                    f"ConvNeXt's shapes in {order}, over timm's `LayerNorm2d`",
                    [row for row in images if order in row["case"]],
                    "LayerNorm2d",
                )
                for order in ("NCHW", "NHWC")
            ),
            line(
                "`add_dyt` at 4096 x 4096, over an add and then dyt",
                suite("add_dyt"),
                "add, then dyt",
            ),
            line("the same, with no huge pages", suite("add_dyt"), "add, then dyt, small pages"),
        ],
    )


def huge_pages() -> str:
    return table(
        ["4096 x 4096", "dtype", "threads", "with huge pages", "with small pages"],
        [
            [
                *(row[key] for key in ("suite", "dtype", "threads")),
                ratio(row["speedups"]["fastest norm"]),
                ratio(row["speedups"]["fastest norm, small pages"]),
            ]
            for row in suite("forward") + suite("forward + backward")
            if row["case"] == "4096 x 4096"
        ],
    )


def core() -> str:
    result = load("core")
    times, kinds = (
        result["microseconds"],
        ("memcpy", "rms_norm", "forward", "add_forward", "backward"),
    )
    cases = [name.split("/") for name in times if re.match(f"{result['backend']}/.*/memcpy", name)]
    cases.sort(key=lambda case: (case[3], case[1] != "float32", int(case[2].split("x")[0])))
    rows = []
    for case in cases:
        found = [times.get("/".join([*case[:4], kind])) for kind in kinds]
        rows.append(
            [case[2].replace("x", " x "), case[1], case[3], *(time(t) if t else "" for t in found)]
        )
    return table(["shape", "dtype", "threads", "`memcpy`", "tuned RMSNorm", *kinds[2:]], rows)


def backends() -> str:
    times = load("core")["microseconds"]
    columns = [(dtype, kind) for dtype in DTYPES for kind in ("forward", "backward")]
    return table(
        ["back end", *(" ".join(column) for column in columns)],
        [
            [name, *(time(times[f"{name}/{dtype}/197x768/1/{kind}"]) for dtype, kind in columns)]
            for name in dict.fromkeys(key.partition("/")[0] for key in times)
        ],
    )


def models() -> str:
    return table(
        ["model", "mode", "with its norms, ms", "speed-up with DyT", "with no layer"],
        [
            [
                label,
                row["case"],
                time(row["microseconds"]["norm"], 1000),
                *map(ratio, row["speedups"].values()),
            ]
            for name, label in MODELS.items()
            for row in load(name)["rows"]
        ],
    )


def draw_chart() -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, dtype in zip(figure.subplots(1, 2, sharey=True), DTYPES, strict=True):
        rows = [row for row in suite("forward") if (row["dtype"], row["threads"]) == (dtype, 1)]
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
    figure.savefig(CHART, dpi=110)


def filled(page: str, tables: dict[str, str]) -> str:
    """The page with each table between its markers."""
    for name, text in tables.items():
        before, start, rest = page.partition(f"<!-- {name} -->\n")
        if "<!-- end -->" not in rest:
            raise SystemExit(f"the page needs the lines <!-- {name} --> and <!-- end -->")
        page = before + start + text + "\n" + rest[rest.index("<!-- end -->") :]
    return page


def rewritten(page: str) -> str:
    tables = {
        "summary": summary(),
        "forward": against_norms("forward", ["four-line", "compiled four-line", "ONNX Runtime"]),
        "training": against_norms("forward + backward", []),
        "huge pages": huge_pages(),
        "core": core(),
        "back ends": backends(),
        "models": models(),
    }
    return filled(page, tables)


def main() -> None:
    PAGE.write_text(rewritten(PAGE.read_text("utf-8")), "utf-8")
    draw_chart()


if __name__ == "__main__":
    main()
