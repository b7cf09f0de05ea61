"""The slips that a newcomer makes get advice."""

import re
import sys

import pytest
from docs.pages import ROOT
from trained_models import command, error_line

from dyt.__main__ import main


def test_without_the_extra_the_command_says_how_to_add_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "typer", None)
    monkeypatch.delitem(sys.modules, "dyt.cli")
    with pytest.raises(SystemExit, match=r"typer is missing.*pip install '\.\[cli\]'"):
        main()


def test_with_part_of_the_extra_it_says_the_same(monkeypatch):
    monkeypatch.setitem(sys.modules, "filelock", None)
    for module in ("dyt.common.workspace", "dyt.trained.pipeline.probe_report"):
        monkeypatch.delitem(sys.modules, module, raising=False)
    assert "filelock is missing; install it, or run pip install '.[cli]'" in error_line(
        command("probe", "./x")
    )


def test_bench_names_a_missing_folder_and_an_option_that_would_do_nothing(tmp_path):
    assert "does not exist" in error_line(command("bench", "--model", tmp_path / "absent"))
    assert "--full" in error_line(command("bench", "--model", tmp_path, "--full"))


def test_the_version_is_that_of_the_cmake_project():
    version = re.search(r"project\(dyt VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())[1]
    result = command("--version")
    assert (result.exit_code, result.stdout) == (0, f"dyt {version}\n")
