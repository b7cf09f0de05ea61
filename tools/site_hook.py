"""The MkDocs hook of mkdocs.yml: what the site needs beyond pages written for a git host."""

import posixpath
import re
from pathlib import Path
from typing import Any

import typer
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page
from typer.cli import get_docs_for_click

from dyt.cli import app

_ROOT = Path(__file__).resolve().parents[1]
_PUBLIC_MODULES = ("dyt", "dyt.functional", "dyt.onnx")
_RELATIVE_LINK = re.compile(r"(?<=\]\()\.\./[^)#\s]+")
_REFERENCE_LINK = re.compile(r"\[`(dyt(?:\.\w+)+|dyt \w+)`\]\([./\w]*(?:python|command-line)\.md")


def _outside(page: File, link: str) -> str | None:
    """The path in the repository, if the link leaves docs/."""
    path = posixpath.normpath(posixpath.join("docs", posixpath.dirname(page.src_uri), link))
    return None if path.startswith("docs/") else path


def _commands() -> str:
    group: Any = typer.main.get_command(app)
    context = typer.Context(group)
    return "".join(
        get_docs_for_click(obj=command, ctx=context, indent=1, call_prefix="dyt")
        for command in group.commands.values()
    )


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Adds each source file that a page links to, as plain text."""
    linked = {
        _outside(page, link)
        for page in files.documentation_pages()
        for link in _RELATIVE_LINK.findall(page.content_string)
    }
    for path in filter(None, linked):
        files.append(File.generated(config, f"source/{path}.txt", abs_src_path=str(_ROOT / path)))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    def to_copy(link: re.Match[str]) -> str:
        path = _outside(page.file, link[0])
        to_top = "../" * page.file.src_uri.count("/")
        return f"{to_top}source/{path}.txt" if path else link[0]

    markdown = _RELATIVE_LINK.sub(to_copy, markdown)
    # The generated headings exist only here, so a page cannot name their anchors itself.
    markdown = _REFERENCE_LINK.sub(lambda link: f"{link[0]}#{link[1].replace(' ', '-')}", markdown)
    # In the repository these two pages have a line for each name. The site adds all of their help.
    if "<!-- names -->" in markdown:
        return markdown + "".join(f"\n::: {name}\n" for name in _PUBLIC_MODULES)
    return f"{markdown}\n{_commands()}" if "<!-- commands -->" in markdown else markdown
