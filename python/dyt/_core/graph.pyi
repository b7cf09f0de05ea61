import enum
from collections.abc import Callable, Sequence

_Shape = Sequence[int]

class Element(enum.Enum):
    REAL = ...
    INDEX = ...
    OTHER = ...

class Op(enum.Enum):
    INPUT = ...
    CONSTANT = ...
    OUTPUT = ...
    BLANK = ...
    FILL = ...
    COPY = ...
    GATHER = ...
    DROPOUT = ...
    NORM = ...
    INLINE_NORM = ...
    LOOKUP = ...
    LINEAR = ...
    PRODUCT = ...
    CONVOLUTION = ...
    ATTENTION = ...
    SOFTMAX = ...
    MIXING = ...
    ROUTING = ...
    ADD = ...
    WEIGHTED_ADD = ...
    MULTIPLY = ...
    DIVIDE = ...
    POWER = ...
    INVERSE_ROOT = ...
    RECTIFIER = ...
    SIGMOID = ...
    TANH = ...
    ERF = ...
    ACTIVATION = ...
    OTHER = ...

class Module:
    name: str
    def __init__(
        self, name: str, gets_bias: bool, widens: bool, is_embedding: bool, other_axes: bool, /
    ) -> None: ...

class Parameter:
    name: str
    module: int
    def __init__(self, name: str, module: int, shape: _Shape, strides: _Shape, /) -> None: ...

class Region:
    parameter: int
    start: int
    shape: list[int]
    strides: list[int]
    def __init__(self, parameter: int, start: int, shape: _Shape, strides: _Shape, /) -> None: ...

class Edge:
    source: int
    value: float | None
    is_swapped: bool
    is_rearranged: bool
    def __init__(
        self, source: int, shape: _Shape, element: Element, regions: Sequence[Region], /
    ) -> None: ...

class Node:
    def __init__(
        self, op: Op, name: str, call: int, inputs: list[Edge], is_real: bool, is_affine: bool, /
    ) -> None: ...

class Graph:
    modules: list[Module]
    parameters: list[Parameter]
    def add_module(self, module: Module, /) -> int: ...
    def add_parameter(self, parameter: Parameter, /) -> int: ...
    def add_node(self, node: Node, /) -> int: ...
    def add_call(self, module: int, parent: int | None, argument: int | None) -> int: ...
    def end_call(self, call: int, results: Sequence[int], returns_tensor: bool, /) -> None: ...

class Linear:
    weight: int
    is_transposed: bool
    bias: int | None
    inputs: int
    outputs: int

class Reader:
    linear: Linear
    factor: float

class FeedForward:
    first: Linear
    up: Linear | None
    norm: int

class Writer:
    linear: Linear
    factor: float
    gains: int | None
    is_swapped: bool
    block: FeedForward | None

class Table:
    weight: int
    rows: int
    factor: float
    is_shared: bool

class StreamNorm:
    module: int
    readers: list[Reader]

class Stage:
    writers: list[Writer]
    norms: list[StreamNorm]

class Stream:
    is_post_norm: bool
    width: int
    stages: list[Stage]
    tables: list[Table]
    entrance: int | None

class LoneNorm:
    module: int
    reason: str

class Streams:
    streams: list[Stream]
    others: list[LoneNorm]

def find_streams(graph: Graph, norms: Sequence[int], /) -> Streams: ...

class NormRole:
    module: int
    role: str
    depth: int
    reads_tokens: bool

class AddedPositions:
    parameter: int
    running: list[int]

class Embedding:
    module: int | None
    looks_up_tokens: bool
    is_rescaled: bool
    positions: list[AddedPositions]

class EmbeddingGroup:
    embeddings: list[Embedding]
    norms: list[int]

class Roles:
    norms: list[NormRole]
    embedding_groups: list[EmbeddingGroup]
    inline_norms: list[int]

def lies_on_a_stream(role: str, /) -> bool: ...
def find_roles(graph: Graph, /) -> Roles: ...

class Product:
    caller: int
    weights: list[Region]
    biases: list[Region] | None

class NormReaders:
    has_run: bool
    obstacle: str | None
    products: list[Product]
    holders: set[int]

class Readers:
    def __init__(self, norms_with_bias: set[int], /) -> None: ...
    def add(self, graph: Graph, /) -> None: ...
    def refuse(self, norm: int, reason: str, /) -> None: ...
    def of(self, norm: int, /) -> NormReaders: ...
    def callers_reading(self, parameter: int, /) -> set[int]: ...
    def obstacle_to(self, product: Product, veto: Callable[[int], str | None], /) -> str | None: ...
