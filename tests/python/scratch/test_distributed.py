"""Two gloo ranks on loopback, started by torchrun."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import torch

import dyt

HERE = Path(__file__).parent


def torchrun(script, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    interface = "lo0" if sys.platform == "darwin" else "lo"
    settings = {"GLOO_SOCKET_IFNAME": interface, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(
        [*launcher, *loopback, script, *arguments],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_ddp_fsdp_and_dtensor_agree_with_one_process(tmp_path, subtests):
    torchrun(HERE / "two_ranks.py", tmp_path)
    first, second = (json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in (0, 1))
    assert len(first) == 10
    for scenario in first:
        with subtests.test(scenario):
            assert first[scenario] == "passed", first[scenario]
            assert second[scenario] == "passed", second[scenario]


def test_the_example_learns_under_torchrun_and_saves_a_model_that_loads(tmp_path):
    example = HERE.parents[2] / "examples" / "train_distributed.py"
    printed = torchrun(example, "--steps=30", f"--output={tmp_path}")
    assert float(re.findall(r"loss ([\d.]+)", printed)[-1]) < 3.5  # 5.5 is a blind guess
    text = torch.tensor([list(b"the value of the expression is the object")])
    assert dyt.from_pretrained(tmp_path)(text, labels=text).loss < 3.5
