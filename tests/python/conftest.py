import functools
import gc
import os
import urllib.request

import hypothesis
import pytest
import torch

from dyt.common.torch_internals import is_watched

# Each full collection walks all that torch and transformers have defined.
gc.set_threshold(100_000)
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@functools.cache
def hub_problem():
    from huggingface_hub import constants, hf_hub_url

    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set"
    try:
        url = hf_hub_url("sentence-transformers/all-MiniLM-L6-v2", "config.json")
        urllib.request.urlopen(url, timeout=30).close()
    except OSError as error:
        return str(error)
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("hub") and hub_problem():
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"the model hub is out of reach: {hub_problem()}")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
    yield
    assert not is_watched(), "a mode was left on, so no later DyT would run its kernel"
