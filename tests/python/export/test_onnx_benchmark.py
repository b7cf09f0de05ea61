import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from onnx_sessions import library

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"


@pytest.mark.parametrize("adds", [False, True])
def test_the_timed_graphs_compute_the_same_as_their_twins(monkeypatch, adds):
    library()
    monkeypatch.syspath_prepend(BENCHMARKS)
    script = runpy.run_path(str(BENCHMARKS / "onnx_runtime.py"))
    results = {kind: job()[0] for kind, job in script["operator_jobs"](adds, (1, 5, 24)).items()}
    torch.testing.assert_close(results["fused"], results["standard"], rtol=1e-4, atol=1e-4)
    assert not np.allclose(results["fused"], results["norm"], atol=0.1)
    if adds:
        apart = results[script["UNFUSED_NORM"]]
        torch.testing.assert_close(results["norm"], apart, rtol=1e-3, atol=1e-3)
