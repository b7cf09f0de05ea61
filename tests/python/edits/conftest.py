import pytest

from dyt.ops import dispatch


@pytest.fixture
def kernel_calls(monkeypatch):
    calls, kernel = [], dispatch.kernel_forward
    monkeypatch.setattr(dispatch, "kernel_forward", lambda *a: calls.append(a) or kernel(*a))
    return calls
