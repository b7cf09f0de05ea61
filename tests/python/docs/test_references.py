"""The hand-written references have every name, and the text names nothing that is not there."""

import pkgutil
import re
import runpy

import pytest
from docs.pages import PAGES, ROOT, code_spans, page_name
from docs.public import COMMANDS, flags


def words_in_code(text):
    prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    return set(re.findall(r"[\w-]+", " ".join(re.findall(r"`([^`]+)`", prose))))


def test_the_command_line_reference_has_each_environment_variable():
    sources = "".join(file.read_text("utf-8") for file in (ROOT / "python/dyt").rglob("*.py"))
    variables = set(re.findall(r"environ\b.{1,6}\"(DYT_\w+)", sources))
    assert variables
    assert (
        variables - words_in_code((ROOT / "docs/reference/command-line.md").read_text("utf-8"))
        == set()
    )


def test_the_lists_of_names_and_commands_are_those_of_the_package():
    for page, text in runpy.run_path(str(ROOT / "tools/reference.py"))["pages"]().items():
        assert page.read_text("utf-8") == text, "run python tools/reference.py"


def test_the_c_reference_has_each_function():
    headers = [file for file in (ROOT / "include/dyt").glob("*.h") if file.name != "cuda.h"]
    declarations = "".join(file.read_text("utf-8") for file in headers)
    functions = set(re.findall(r"^DYT_API [^(]*?(\w+)\(", declarations, re.MULTILINE))
    assert "dyt_forward" in functions
    assert (
        functions - words_in_code((ROOT / "docs/guides/use-from-cpp.md").read_text("utf-8"))
        == set()
    )


def test_the_manual_has_each_cmake_option():
    files = [ROOT / "CMakeLists.txt", *ROOT.glob("bindings/*/CMakeLists.txt")]
    build = "".join(file.read_text() for file in files)
    options = set(re.findall(r"^option\((DYT_\w+)", build, re.MULTILINE))
    options |= set(re.findall(r"^set\((DYT_\w+) .*CACHE STRING", build, re.MULTILINE))
    assert "DYT_HIGHWAY" in options
    assert options - {span for page in PAGES for span in code_spans(page)} == set()


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_names_commands_and_flags_in_the_text_exist(page):
    for span in code_spans(page):
        if name := re.match(r"dyt(\.(?!(h|hpp|lock|pc)\b)\w+)+", span):
            pkgutil.resolve_name(name[0])
        elif words := re.match(r"dyt ([a-z][a-z-]*)(.*)", span):
            assert words[1] in COMMANDS, span
            used = set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", words[2]))
            assert used <= {"--help", *flags(COMMANDS[words[1]])}, span
