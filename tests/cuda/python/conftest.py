"""These tests run on a card, or on a pretended one if DYT_TEST_CORE names a build of dyt._core.

CTest does the second, in a process of its own, and `make gpu-check` the first.
"""

import os

import pytest
import torch
from pretend_gpu import PretendGpu

CORE = os.environ.get("DYT_TEST_CORE")
PRETEND = PretendGpu(CORE) if CORE else None


@pytest.fixture(autouse=True)
def device():
    if PRETEND is None and not torch.cuda.is_available():
        pytest.skip("PyTorch sees no GPU")
    torch.manual_seed(0)
    return "cuda" if PRETEND is None else "cpu"


@pytest.fixture
def emulator():
    if PRETEND is None or not PRETEND.emulated:
        pytest.skip("needs the emulator")
    yield PRETEND
    PRETEND.plant()
    PRETEND.capturing, PRETEND.streams, PRETEND.elsewhere = False, {}, {}


@pytest.fixture
def untried(monkeypatch):
    monkeypatch.setattr("dyt.ops.first_use._faults", {})
    monkeypatch.setattr("dyt.ops.first_use._causes_told", set())


@pytest.fixture
def no_formula(monkeypatch):
    """The layer can then give nothing but the kernels' results."""
    monkeypatch.delattr("dyt.ops.dispatch.formula")
    monkeypatch.delattr("dyt.ops.autograd.formula")
