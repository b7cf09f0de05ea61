"""Rewrite the tables of docs/guides/run-on-a-gpu.md from benchmarks/results/gpu.json.

That file is a copy of the one that `make gpu-check` leaves in build/gpu/bench.json.
"""

from report import ROOT, Json, filled, load, ratio, table, time

PAGE = ROOT / "docs/guides/run-on-a-gpu.md"


def targets(results: Json) -> str:
    return table(
        ["quantity", "target", "measured", ""],
        [
            [
                aim["name"],
                aim["wanted"],
                f"{aim['measured']:.2f}",
                "met" if aim["measured"] >= aim["wanted"] else "**missed**",
            ]
            for aim in results["targets"]
        ],
    )


def timings(rows: list[Json], unit: str, speedups: list[str]) -> str:
    names = list(rows[0]["microseconds"])
    has_several_suites = len({row["suite"] for row in rows}) > 1
    return table(
        [unit, *names, *(f"speed-up over the {peer}" for peer in speedups)],
        [
            [
                f"{row['case']}, {row['suite']}" if has_several_suites else row["case"],
                *(time(row["microseconds"][name], 1000 if unit == "ms" else 1) for name in names),
                *(ratio(row["speedups"][peer]) for peer in speedups),
            ]
            for row in rows
        ],
    )


def rewritten(page: str) -> str:
    results = load("gpu")

    def suites(start: str) -> list[Json]:
        return [row for row in results["rows"] if row["suite"].startswith(start)]

    return filled(
        page,
        {
            "targets": targets(results),
            "kernels": timings(suites("kernels"), "µs", []),
            "module": timings(suites("forward"), "µs", ["best peer"]),
            "llama": timings(suites("LLaMA"), "ms", ["unfused RMSNorm", "fastest norm"]),
        },
    )


if __name__ == "__main__":
    PAGE.write_text(rewritten(PAGE.read_text("utf-8")), "utf-8")
