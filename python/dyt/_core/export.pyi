from collections.abc import Callable, Mapping, Sequence
from typing import Any

_Observations = Mapping[str, Sequence[float]]

class Value:
    name: str
    type: int
    shape: list[int] | None
    is_output: bool
    def constant(self) -> Any: ...

class Node:
    name: str
    op: str
    inputs: list[Value | None]
    outputs: list[Value]
    attributes: dict[str, Any]
    is_new: bool

class Graph:
    def add_value(
        self,
        name: str,
        type: int,
        shape: Sequence[int] | None,
        load: Callable[[str], Any] | None,
        is_input: bool,
        is_output: bool,
    ) -> None: ...
    def add_node(
        self,
        name: str,
        op: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        attributes: Mapping[str, Any],
        /,
    ) -> None: ...
    def nodes(self) -> list[Node]: ...

class Preparation:
    wide_shares: list[str]
    def __init__(self, graph: Graph, softmaxes: _Observations, is_for_int8: bool, /) -> None: ...

class Tensor:
    name: str
    shape: list[int]
    dtype: str
    values: Any
    node: str
    source: str
    limits: tuple[float, float]
    is_wide: bool

class Operator:
    name: str
    inputs: list[int]
    output: int
    options: dict[str, Any]

class LiteRtModel:
    tensors: list[Tensor]
    operators: list[Operator]
    inputs: list[tuple[str, int]]
    outputs: list[tuple[str, int]]
    input_orders: dict[str, list[int]]
    def __init__(self, graph: Graph, preparation: Preparation, /) -> None: ...

def absorb_additions(graph: Graph, masks: set[str], /) -> None: ...
def lower_to_opset(graph: Graph, opset: int, /) -> None: ...
def simplify(graph: Graph, multiply: Callable[[Any, Any], Any], /) -> None: ...
def watch_softmaxes(graph: Graph, /) -> None: ...
def watch_ranges(graph: Graph, /) -> None: ...
def plan_qdq(
    graph: Graph, preparation: Preparation, ranges: _Observations, /
) -> tuple[list[str], dict[str, tuple[float, float]]]: ...
def skip_needless_dequantising(graph: Graph, /) -> None: ...
def qdq_leftovers(graph: Graph, quantised: Graph, /) -> list[dict[str, Any]]: ...
def explain_leftovers(
    graph: Graph, operators: Sequence[tuple[str, str, str]], /
) -> list[dict[str, Any]]: ...
