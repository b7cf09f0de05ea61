"""Traces one or more forward passes, and collects each norm's calls, role and depth."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import nn

from dyt.analysis.graph import Call, Flow, Node, trace
from dyt.analysis.made_up_inputs import Attempt, for_block, for_model, is_library_model
from dyt.analysis.norm_calls import Line
from dyt.analysis.roles import Structure


@contextlib.contextmanager
def explaining_failure(inputs: Mapping[str, Any]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ValueError(
            f"the model failed on example_inputs (keys {list(inputs)}), which must be the "
            f"arguments of its forward: {type(error).__name__}: {error}"
        ) from error


class Tracer:
    def __init__(self, watched: Iterable[nn.Module]) -> None:
        self._watched = set(watched)
        self.calls: dict[nn.Module, list[Call]] = {}  # in order of execution
        self.roles: dict[nn.Module, str] = {}
        self.positions: dict[nn.Module, int] = {}
        self.passes: list[Attempt] = []  # those that ran a whole model or tower
        self.covered: set[nn.Module] = set()  # the norms inside a model that was traced whole
        self.read_from_outside: set[nn.Module] = set()
        self.embedding_groups: list[list[Node]] = []
        self.fed_by_tokens: set[nn.Module] = set()
        self.inline_norms: list[Line] = []
        self.failure: str | None = None  # of the first made-up input that did not fit

    def run_example(self, model: nn.Module, inputs: Mapping[str, Any]) -> None:
        with explaining_failure(inputs):
            flow = trace(model, inputs, self._watched)
        self._absorb(flow)
        self.passes.append((model, dict(inputs)))
        self.covered |= self._watched

    def run_made_up(self, model: nn.Module) -> None:
        """Traces each library model on made-up inputs, then each block that was not reached."""
        parts = [module for module in model.modules() if is_library_model(module)]
        for part in parts:
            for entry, attempts in enumerate(for_model(part)):
                known = set(self.calls)
                if self._try(part, attempts):  # Only the first way in is meant to reach all of it.
                    reach = self.calls.keys() - known if entry else part.modules()
                    self.covered |= self._watched.intersection(reach)
        lists = (m for part in parts for m in part.modules() if isinstance(m, nn.ModuleList))
        for blocks in dict.fromkeys(lists):
            for block in blocks:
                if block is not None and block not in self._watched:
                    self._try(block, for_block(block), is_block=True)

    def _try(self, part: nn.Module, attempts: Iterable[Attempt], *, is_block: bool = False) -> bool:
        inside = self._watched.intersection(part.modules())
        if inside <= self.calls.keys() or (is_block and not inside.isdisjoint(self.calls)):
            return False
        for function, inputs in attempts:
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    flow = trace(part, inputs, inside, function)
            except Exception as error:  # A guess may fail in any way.
                self.failure = self.failure or f"{type(error).__name__}: {error}".splitlines()[0]
            else:
                self._absorb(flow)
                self.passes += [] if is_block else [(function, inputs)]
                return True
        return False

    def _absorb(self, flow: Flow) -> None:
        structure = Structure(flow)
        if self.calls.keys().isdisjoint(flow.calls):
            self.embedding_groups += structure.embedding_groups()
            self.inline_norms += flow.inline_norms
        for module, role in structure.roles().items():
            self.roles.setdefault(module, role)
            self.calls.setdefault(module, flow.calls[module])
        self.positions = structure.positions() | self.positions
        self.fed_by_tokens |= structure.fed_by_tokens()
        self.read_from_outside |= flow.read_from_outside
