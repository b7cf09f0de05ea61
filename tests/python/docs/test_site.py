"""The site builds strictly, and its generated pages have the whole public interface."""

import re

import pytest
from docs.pages import ROOT
from docs.public import COMMANDS, NAMES, flags
from mkdocs.commands.build import build
from mkdocs.config import load_config


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    config = load_config(str(ROOT / "mkdocs.yml"), site_dir=str(folder))
    assert config.strict
    build(config)
    return folder


def test_the_python_reference_has_every_public_name_and_no_other(site):
    page = (site / "reference/python.html").read_text("utf-8")
    assert set(re.findall(r'<h3 id="(dyt\.[\w.]+)"', page)) == set(NAMES)


@pytest.mark.parametrize("name", COMMANDS)
def test_the_command_line_reference_explains_each_option(site, name):
    page = (site / "reference/command-line.html").read_text("utf-8")
    section = page.partition(f'<h2 id="dyt-{name}"')[2].partition("<h2")[0]
    options = " ".join(re.findall(r"<li><code>(-[^<]*)</code>", section))
    assert set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", options)) >= flags(COMMANDS[name])
    assert COMMANDS[name].help
    assert [option.name for option in COMMANDS[name].params if not option.help] == []


def test_links_reach_a_generated_heading_and_a_source_file(site):
    assert "python.html#dyt.check" in (site / "guides/train-from-scratch.html").read_text("utf-8")
    header = "include/dyt/cuda.h"
    assert f"../source/{header}.txt" in (site / "guides/run-on-a-gpu.html").read_text("utf-8")
    assert (site / f"source/{header}.txt").read_bytes() == (ROOT / header).read_bytes()
