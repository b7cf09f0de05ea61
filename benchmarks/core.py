"""Run builds of core_benchmark in turns, and print their times as JSON.

python benchmarks/core.py HIGHWAY_BUILD PORTABLE_BUILD
"""

import json
import subprocess
import sys
from collections import defaultdict
from dataclasses import asdict

from dyt.common.timing import quartiles

TURNS = 3
OPTIONS = (
    "--benchmark_repetitions=3",
    "--benchmark_min_time=0.015",
    "--benchmark_enable_random_interleaving=true",
    "--benchmark_format=json",
)


def backends(program: str) -> list[str]:
    names = subprocess.check_output([program, "--benchmark_list_tests"], text=True).split()
    return list(dict.fromkeys(name.partition("/")[0] for name in names))


def main(programs: list[str]) -> None:
    fastest = backends(programs[0])[0]
    # Every size on the fastest back end, and one that fits the cache on the others.
    cases = (
        f"{fastest}/.*/1/|{fastest}/.*x4096/2/(memcpy|forward)"
        "|(avx|neon).*/197x768/1/(forward|backward)"
    )
    samples = defaultdict(list)
    for program in programs * TURNS:
        output = subprocess.check_output([program, f"--benchmark_filter={cases}", *OPTIONS])
        for run in json.loads(output)["benchmarks"]:
            if run["run_type"] == "iteration":
                samples[run["run_name"].removesuffix("/real_time")].append(run["real_time"])
    times = {name: asdict(quartiles(samples[name])) for name in sorted(samples)}
    print(json.dumps({"format_version": 1, "backend": fastest, "microseconds": times}, indent=1))


if __name__ == "__main__":
    main(sys.argv[1:])
