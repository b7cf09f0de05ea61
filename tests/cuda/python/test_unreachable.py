"""The real build, on a pretended device that its CUDA runtime cannot reach."""

import os
import warnings

import pytest
import torch
from layer_oracle import assert_matches, random_layer

from dyt._core.layer import cuda_architectures


@pytest.mark.skipif("DYT_TEST_CORE" not in os.environ, reason="CTest runs this")
@pytest.mark.usefixtures("untried")
def test_the_layer_takes_the_formula_and_warns_once():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for squash in ("tanh", "tanh", "erf"):
            assert_matches(random_layer(8, squash=squash), torch.randn(3, 8))
    (message,) = (str(warning.message) for warning in caught)
    if cuda_architectures():
        assert "CUDA could not" in message
        assert "device 1000" in message
    else:
        assert "built without its CUDA kernels" in message
