"""Rewrites the lists of Python names and of commands in docs/reference, from the package."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

import dyt
import dyt.onnx
from dyt.cli import app
from dyt.common.files import write_text
from dyt.common.tables import with_blocks

_FOLDER = Path(__file__).resolve().parents[1] / "docs/reference"


def _summary(text: str | None) -> str:
    return " ".join(inspect.cleandoc(text or "").partition("\n\n")[0].split())


def names() -> Iterator[str]:
    for module in (dyt, dyt.functional, dyt.onnx):
        for name in module.__all__:
            if callable(value := getattr(module, name)):
                source = f"../../python/{value.__module__.replace('.', '/')}.py"
                parameters = inspect.signature(value).parameters.values()
                usual = [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
                more = ["..."] if len(usual) < len(parameters) else []
                call = f"{module.__name__}.{name}({', '.join(usual + more)})"
                yield f"- [`{call}`]({source}): {_summary(value.__doc__)}"


def commands() -> Iterator[str]:
    group: Any = typer.main.get_command(app)
    for name, command in group.commands.items():
        arguments = [p.metavar for p in command.params if not p.opts[0].startswith("-")]
        options = [f"`{p.opts[0]}`" for p in command.params if p.opts[0].startswith("-")]
        usage = " ".join(["dyt", name, *arguments])
        yield f"- `{usage}`: {_summary(command.help)} {', '.join(options)}".rstrip()


def pages() -> dict[Path, str]:
    lists = {"python.md": names, "command-line.md": commands}
    return {
        page: with_blocks(page.read_text("utf-8"), {lines.__name__: "\n".join(lines())})
        for page, lines in ((_FOLDER / name, lines) for name, lines in lists.items())
    }


if __name__ == "__main__":
    for path, text in pages().items():
        write_text(path, text)
