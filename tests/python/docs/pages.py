"""Reads the manual's pages as a Markdown renderer does."""

import re
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
FOLDERS = r"(\.ci|benchmarks|bindings|cmake|docs|examples|include|python|src|studies|tests|tools)"
_PARSER = MarkdownIt("commonmark").enable("table")


def page_name(page):
    return str(page.relative_to(ROOT))


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    language: str | None  # None for a block with no fence
    text: str
    mark: str  # the comment on the line before the fence

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    @property
    def source(self):
        """The file that the block quotes, if it does."""
        return self.mark.removeprefix("from:").strip() if self.mark.startswith("from:") else None


def _tokens(page):
    return _PARSER.parse(page.read_text("utf-8"))


def _inline(page):
    return [child for token in _tokens(page) for child in token.children or ()]


def blocks(page):
    lines, found = ["", *page.read_text("utf-8").split("\n")], []
    for token in _tokens(page):
        is_html = token.type in ("html_block", "inline") and re.search(r"<pre\b", token.content)
        if token.type in ("fence", "code_block") or is_html:
            language = token.info.strip() if token.type == "fence" else None
            comment = re.fullmatch(r"\s*<!--(.*)-->\s*", lines[token.map[0]])
            mark = comment[1].strip() if comment else ""
            found.append(Block(page, token.map[0] + 1, language, token.content, mark))
    return found


def code_spans(page):
    return [token.content for token in _inline(page) if token.type == "code_inline"]


def links(page):
    kinds = {"link_open": "href", "image": "src"}
    return [token.attrs[kinds[token.type]] for token in _inline(page) if token.type in kinds]


def sections(page):
    """Each heading's text with the Markdown under it, as far as the next heading of any level."""
    tokens, lines = _tokens(page), page.read_text("utf-8").split("\n")
    headings = [tokens[i + 1] for i, token in enumerate(tokens) if token.type == "heading_open"]
    ends = [*(heading.map[0] for heading in headings[1:]), len(lines)]
    return [
        ("".join(part.content for part in heading.children), "\n".join(lines[heading.map[1] : end]))
        for heading, end in zip(headings, ends, strict=False)
    ]


def anchors(page):
    """As GitHub makes them."""
    slugs = [
        re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title, _ in sections(page)
    ]
    repeats = [slugs[:i].count(slug) for i, slug in enumerate(slugs)]
    return {f"{slug}-{n}" if n else slug for slug, n in zip(slugs, repeats, strict=True)}


def logical_lines(text):
    """With continuations joined, and with no blank line or repeated space."""
    lines = text.replace("\\\n", " ").splitlines()
    return [" ".join(line.split()) for line in lines if line.strip()]


def commands(text):
    """The lines of a shell script, less its comments and the `step` with which CI times one."""
    lines = (re.sub(r"^(\w+=\S+ )*step |(^| )#( .*)?$", "", line) for line in logical_lines(text))
    return [line for line in lines if line]
