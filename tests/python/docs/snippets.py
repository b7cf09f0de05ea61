"""Checks each code block of the manual by its language. Any other, or an indented block, fails.

- python, sh: a page's blocks run in order in a scratch folder, the Python ones in one namespace.
  Long commands run small, as stand_ins.py lists. A `pip` or `make` command must stand in a script
  of .ci instead, except that the demo's own command is run.
- c, cpp: compiled, linked and run, against build/venv or the folder that DYT_BUILD_DIR names.
- json: parsed.
- text: after the comment `<!-- output -->`, it must be what the block before it printed.
- any of those, or cmake, after `<!-- from: FILE -->`: each line must stand in that file.

A command within a sentence or a table is not run, but its target, script and flags must exist.
"""

import contextlib
import io
import json
import os
import re
import shutil
from pathlib import Path

import pytest
from docs import shell, stand_ins
from docs.pages import FOLDERS, ROOT, blocks, commands, logical_lines

_COMPILERS = {"c": ("CC", "cc", "-std=c11"), "cpp": ("CXX", "c++", "-std=c++20")}
_LANGUAGES = ("python", "sh", "json", "text", *_COMPILERS)
_ONLY_QUOTED = ("cmake",)
_HUB_NAME = re.compile(
    r"""(?:from_pretrained\(\s*["']|dyt (?:probe|convert|rank) )(\w[\w.-]*/[\w.-]+)"""
)


def check_form(block):
    assert block.language is not None, f"{block}: put it between fences, with a language"
    known = _LANGUAGES + (_ONLY_QUOTED if block.source else ())
    assert block.language in known, f"{block}: nothing would check a block of '{block.language}'"
    if block.language == "json":
        json.loads(block.text)
    if block.source:
        file = ROOT / block.source
        assert file.is_file(), f"{block}: there is no {block.source}"
        assert file.suffix != ".md", f"{block}: CI does not run {block.source}"
        lines = commands if block.language == "sh" else logical_lines
        theirs = lines(file.read_text("utf-8"))
        missing = [line for line in lines(block.text) if line not in theirs]
        assert not missing, f"{block}: {block.source} lacks {missing}"


def own_blocks(page, *languages):
    return [block for block in blocks(page) if block.language in languages and not block.source]


def needs_hub(page):
    return any(
        block.language == "python" or name not in stand_ins.MODELS
        for block in own_blocks(page, "python", "sh")
        for name in _HUB_NAME.findall(block.text)
    )


def _copy_checkout(scratch):
    """Without the builds, environments and models that may lie about in it."""
    for path in ROOT.iterdir():
        if re.fullmatch(FOLDERS, path.name):
            shutil.copytree(path, scratch / path.name, ignore=shutil.ignore_patterns("__pycache__"))
        elif path.name in ("CMakeLists.txt", "LICENSE"):
            shutil.copy(path, scratch)


def run_page(page, scratch):
    """In a copy of the checkout, so that a command may name its files, and rewrite them."""
    if own_blocks(page, "sh"):
        _copy_checkout(scratch)
    namespace, printed = {"__name__": "__main__"}, io.StringIO()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(scratch)
        for block in own_blocks(page, "python", "sh", "text"):
            if block.language != "text":
                printed = io.StringIO()
                try:
                    with contextlib.redirect_stdout(printed):
                        _run(block, namespace)
                finally:
                    print(f"== {block}\n{printed.getvalue()}")
            elif block.mark == "output":
                expected, actual = logical_lines(block.text), logical_lines(printed.getvalue())
                assert expected == actual, f"{block}: the block before it printed {actual}"


def _run(block, namespace):
    if block.language == "sh":
        shell.run_block(block.text)
    else:  # The blank lines make a traceback point into the page.
        exec(compile("\n" * block.line + block.text, str(block.page), "exec"), namespace)


def _library():
    """What to link, from the build of `make test` or the one that DYT_BUILD_DIR names."""
    build = ROOT / os.environ.get("DYT_BUILD_DIR", "build/venv")
    assert (build / "libdyt.a").is_file(), (
        f"{build} has no libdyt.a: run make, or set DYT_BUILD_DIR"
    )
    cache = (build / "CMakeCache.txt").read_text()
    cuda = re.findall(r"^CUDA_cudart_static_LIBRARY:\w+=(.*\.a)$", cache, re.MULTILINE)
    return [build / "libdyt.a", *cuda, *(["-ldl", "-lrt"] if cuda else []), "-pthread"]


def _compiler(language):
    variable, default, standard = _COMPILERS[language]
    return [*os.environ.get(variable, default).split(), standard]


def compile_block(block, scratch):
    source, program = Path(scratch, f"block.{block.language}"), Path(scratch, "block")
    source.write_text(f'#line {block.line + 1} "{block.page.name}"\n{block.text}', "utf-8")
    flags = ["-Wall", "-Wextra", "-Werror", "-Wno-unused", "-DDYT_STATIC", f"-I{ROOT}/include"]
    shell.run(*_compiler(block.language), *flags, "-c", source, "-o", f"{program}.o")
    has_main = re.search(r"\bmain\s*\(", block.text)
    if not has_main:  # Linking still shows that the library has what the block calls.
        Path(scratch, "main.cpp").write_text("int main() {}\n")
    parts = [f"{program}.o", *([] if has_main else [Path(scratch, "main.cpp")])]
    shell.run(*_compiler("cpp"), *parts, *_library(), "-o", program)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(scratch)
        shell.run(program)
