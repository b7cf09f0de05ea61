"""The harness of `make gpu-check`, on the CPU. No test here depends on how long anything takes."""

import json
import os
import subprocess
import sys
import types
from pathlib import Path

import gpu_layers
import gpu_llama as llama
import gpu_suite as gpu
import pytest
import torch

from dyt.bench import peers, results
from dyt.common import timing

SCRIPT = Path(__file__).parents[3] / "tools/gpu-check.sh"
TINY = llama.Sizes(blocks=2, width=16, heads=2, hidden=24, vocabulary=11, tokens=5)


@pytest.fixture
def report(monkeypatch, tmp_path):
    monkeypatch.setattr(timing, "_BATCH_SECONDS", 1e-9)
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setattr(gpu_layers, "LARGE", (8, 16))
    monkeypatch.setattr(gpu_layers, "SMALL", (2, 16))
    monkeypatch.setattr(llama, "SIZES", TINY)
    for suite in (gpu_layers, llama):
        monkeypatch.setattr(suite, "ROUNDS", 2)

    def run():
        gpu.run(torch.device("cpu"), tmp_path / "results.json")
        return json.loads((tmp_path / "results.json").read_text())

    return run


def test_every_peer_is_reported(report, monkeypatch, capsys):
    liger = types.SimpleNamespace(LigerDyT=peers.FourLineDyT)
    monkeypatch.setitem(sys.modules, "liger_kernel.transformers.dyt", liger)
    monkeypatch.setattr(peers, "installed", lambda name: name == "liger_kernel")
    found = report()
    timed = {(row["suite"], row["case"]): set(row["microseconds"]) for row in found["rows"]}
    assert (found["format_version"], len(timed)) == (1, 12)
    assert timed["kernels", "8 x 16"] == {"copy", "forward", "backward"}
    layers = {"dyt", "LayerNorm", "RMSNorm", "four-line", "compiled four-line", "Liger"}
    assert timed["forward", "8 x 16"] == timed["forward + backward", "2 x 16"] == layers
    assert timed["forward + backward in a graph", "8 x 16"] == layers
    assert timed["LLaMA-7B", "training, 2 blocks"] >= {"unfused RMSNorm", "RMSNorm", "dyt"}
    assert "measured on the CPU" in capsys.readouterr().out


def test_speedups_are_over_a_copy_and_over_the_best_peer(report, monkeypatch, capsys):
    seconds = {"copy": 4, "forward": 5, "backward": 6, "dyt": 2, "RMSNorm": 3}
    monkeypatch.setattr(
        results, "interleave", lambda jobs, *_: {name: 2 * [seconds.get(name, 9)] for name in jobs}
    )
    found = {(row["suite"], row["case"]): row["speedups"] for row in report()["rows"]}
    kernels, module = found["kernels", "8 x 16"], found["forward + backward", "8 x 16"]
    ratios = [kernels["forward"], kernels["backward"], module["best peer"], module["four-line"]]
    assert [ratio["median"] for ratio in ratios] == pytest.approx([0.8, 4 / 6, 1.5, 4.5])
    assert "best peer 1.50 (1.50-1.50)" in " ".join(capsys.readouterr().out.split())


def test_the_clock_waits_for_a_gpu(monkeypatch):
    waited, device = [], torch.device("cuda:1")
    monkeypatch.setattr(torch.cuda, "synchronize", waited.append)
    timing.clock_for(device)()
    assert waited == [device]


def test_the_model_has_llama_7bs_size_and_shrinks_to_fit():
    with torch.device("meta"):
        weights = sum(p.numel() for p in llama.Llama(llama.SIZES).parameters())
    assert weights + 65 * 4096 == 6_738_415_616
    assert llama.that_fit(llama.SIZES, 80e9).blocks == 32
    assert 1 < llama.that_fit(llama.SIZES, 24e9).blocks < 16


def test_with_no_gpu_nothing_is_timed(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="no GPU"):
        gpu.main([str(tmp_path / "results.json")])


def test_the_script_goes_on_after_a_failed_step_and_names_it(tmp_path):
    for name, body in (
        ("compute-sanitizer", 'echo "$2"; [ "$2" != racecheck ]'),
        ("py", 'echo "$2"'),
    ):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHON": "py"}
    done = subprocess.run([SCRIPT, "sanitize", "bench"], env=env, capture_output=True, text=True)
    ran = [line for line in done.stdout.splitlines() if not line.startswith("==")]
    assert ran == [
        "memcheck",
        "racecheck",
        "initcheck",
        "synccheck",
        str(SCRIPT.parents[1] / "build/gpu/bench.json"),
    ]
    assert (done.returncode, done.stderr) == (1, "gpu-check: failed: sanitize\n")
