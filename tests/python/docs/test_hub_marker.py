"""A test that needs the model hub may skip on a laptop, and never in CI."""

import types

import pytest


@pytest.mark.parametrize(
    ("ci", "outcome"), [("true", pytest.fail.Exception), ("", pytest.skip.Exception)]
)
def test_without_the_hub_a_marked_test_fails_in_ci_alone(request, monkeypatch, ci, outcome):
    conftest = request.config.pluginmanager.get_plugin(str(request.path.parents[1] / "conftest.py"))
    monkeypatch.setattr(conftest, "hub_problem", lambda: "no route")
    monkeypatch.setenv("CI", ci)
    marked = types.SimpleNamespace(get_closest_marker=lambda name: name == "hub")
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception), match="no route") as raised:
        conftest.pytest_runtest_setup(marked)
    assert raised.type is outcome
