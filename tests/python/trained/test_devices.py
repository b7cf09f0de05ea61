"""Batches are made on the CPU, and the model may be elsewhere. tests/cuda tries a real card."""

import contextlib
import subprocess
import sys
from pathlib import Path

import torch

from dyt.common.dtypes import fast_dtype


def test_the_commands_and_the_public_calls_run_on_an_accelerator():
    """In a process of its own, as a device cannot be unregistered."""
    tests = Path(__file__).with_name("on_pretend_device.py")
    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", tests]
    result = subprocess.run(pytest, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_models_own_gpu_is_asked_whether_it_has_bfloat16(monkeypatch):
    current = [0]

    @contextlib.contextmanager
    def selecting(device):
        current.append(device.index)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", selecting)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: current[-1] == 1)
    assert [fast_dtype(torch.device("cuda", i)) for i in (0, 1)] == [torch.float32, torch.bfloat16]
