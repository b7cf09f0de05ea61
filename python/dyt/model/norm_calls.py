"""Finds the calls of `F.rms_norm` and `F.layer_norm` in a model's own source, and on the stack."""

from __future__ import annotations

import ast
import contextlib
import inspect
import linecache
import traceback
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

NORMS = (nn.functional.rms_norm, nn.functional.layer_norm, torch.rms_norm, torch.layer_norm)
# Their norms are modules wherever a DyT could stand, and their source changes between versions.
_LIBRARIES = {"torch", "torchvision", "transformers", "timm", "diffusers", "peft", "dyt"}
_PLUMBING = {"torch", "dyt"}


class Line(NamedTuple):
    place: str  # the file and the line's number
    is_replaceable: bool  # a call of one of NORMS, in the user's own code


def is_norm(callee: object) -> bool:
    return any(callee is norm for norm in NORMS)


def is_own_code(module_name: str | None) -> bool:
    return str(module_name).partition(".")[0] not in _LIBRARIES


def calling_line() -> Line:
    """The innermost line of the model's code that is running."""
    is_call = False
    for frame, number in traceback.walk_stack(None):
        module = frame.f_globals.get("__name__", "")
        if module.partition(".")[0] not in _PLUMBING:
            return Line(f"{frame.f_code.co_filename}:{number}", is_call and is_own_code(module))
        is_call |= any(frame.f_code is getattr(norm, "__code__", None) for norm in NORMS)
    return Line("torch", False)


def syntax_of(function: Any) -> ast.FunctionDef | None:
    """None unless it is a plain function of the user's own, whose source can be read."""
    is_plain = isinstance(function, types.FunctionType) and not hasattr(function, "__wrapped__")
    if is_plain and is_own_code(function.__module__):
        code = function.__code__
        lines = linecache.getlines(code.co_filename, function.__globals__)
        with contextlib.suppress(SyntaxError, IndexError):
            block = inspect.getblock(lines[code.co_firstlineno - 1 :])
            opening = "if 1:\n" if block[0][0].isspace() else ""
            tree = ast.parse(opening + "".join(block))
            ast.increment_lineno(tree, code.co_firstlineno - 1 - len(opening.splitlines()))
            found = next((n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef)), None)
            return found if found and found.name == code.co_name else None
    return None


def norm_calls(function: Any, syntax: ast.FunctionDef) -> Iterator[tuple[ast.Call, Any]]:
    """Each call, with its callee: one of NORMS, or a function of one argument that calls one."""
    for call, callee in _calls(function, syntax):
        if is_norm(callee):
            unpacks = any(isinstance(x, ast.Starred) for x in call.args)
            if not unpacks and all(keyword.arg for keyword in call.keywords):
                yield call, callee
        elif len(call.args) == 1 and not call.keywords and (inner := syntax_of(callee)):
            callees = [each for _, each in _calls(callee, inner)]
            if any(map(is_norm, callees)):
                yield call, callee


def _calls(function: Any, syntax: ast.FunctionDef) -> list[tuple[ast.Call, Any]]:
    """In the order of the source."""
    code, known = function.__code__, dict(function.__globals__)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It may be empty.
            known[name] = cell.cell_contents

    def value(node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute):
            holder = value(node.value)
            return vars(holder).get(node.attr) if inspect.ismodule(holder) else None
        is_outer = isinstance(node, ast.Name) and node.id not in code.co_varnames
        return known.get(node.id) if is_outer else None  # type: ignore[attr-defined]

    calls = (node for node in ast.walk(syntax) if isinstance(node, ast.Call))
    return [(c, value(c.func)) for c in sorted(calls, key=lambda c: (c.lineno, c.col_offset))]
