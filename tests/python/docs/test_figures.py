"""The benchmarks that the manual names run, and its tables are those of their results.

The studies test their own pages.
"""

import importlib
import json
import sys

import pytest
import trained_models
from docs.pages import ROOT

from dyt.common import timing


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    yield importlib.import_module
    for file in (ROOT / "benchmarks").glob("*.py"):
        sys.modules.pop(file.stem, None)


@pytest.mark.parametrize("name", ["speed", "gpu", "engines"])
def test_the_page_shows_the_committed_results(script, name):
    report = script("report")
    page = (ROOT / f"docs/measurements/{name}.md").read_text("utf-8")
    stale = page.replace("<!-- end -->", "| a stale row |\n<!-- end -->")
    assert report.rewritten(stale, report.pages()[name]) == page != stale


def test_the_speedup_without_huge_pages_uses_the_run_without_them(script):
    def medians(values):
        return {name: {"median": value} for name, value in values.items()}

    speedup = script("report").on_small_pages
    small = {"microseconds": medians({"dyt": 1}), "speedups": medians({"peer": 2})}
    large = {
        "microseconds": medians({"dyt": 1, "dyt, small pages": 4, "peer": 12}),
        "speedups": medians({"norm": 5, "norm, small pages": 1.25, "peer": 12}),
    }
    assert [speedup(small, "peer"), speedup(large, "norm"), speedup(large, "peer")] == [2, 1.25, 3]


def test_the_gain_of_folding_is_timed_beside_a_control(script, monkeypatch, tmp_path):
    gain = script("fold_gain")
    tiny = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    monkeypatch.setattr(
        gain, "MODELS", {name: (kind, tiny) for name, (kind, _) in gain.MODELS.items()}
    )
    monkeypatch.setattr(gain, "ROUNDS", 2)
    monkeypatch.setattr(timing, "_BATCH_SECONDS", 1e-9)
    monkeypatch.setattr(sys, "argv", ["fold_gain.py", "models", str(tmp_path / "gain.json")])
    gain.main()
    rows = json.loads((tmp_path / "gain.json").read_text())["rows"]
    assert [set(row["speedups"]) for row in rows] == [{"folded", "control"}] * 4


def test_the_error_of_folding_is_near_each_dtypes_own(script, tmp_path, capsys):
    script("fold_error").main(str(trained_models.save("llama", tmp_path)))
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    folded = {dtype: float(error) for dtype, _, _, error in rows}
    assert 0 < folded["float32"] < 1e-4 < folded["float16"] < folded["bfloat16"] < 0.1
