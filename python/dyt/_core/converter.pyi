from collections.abc import Callable, Sequence

from torch import Tensor

from dyt._core.graph import Graph, Stream

class Unsuitable(ValueError): ...

class Norm:
    def __init__(
        self,
        module: int,
        is_centred: bool,
        eps: float,
        weight: Tensor,
        bias: Tensor,
        is_kept: bool,
        needs_stream: bool,
        /,
    ) -> None: ...

class Stop:
    def __init__(
        self, norm: int, is_last_call: bool, rows: int, first_rows: int, examples: int, /
    ) -> None: ...

class Options:
    def __init__(
        self,
        carries: bool,
        squash: str,
        like: Tensor | None,
        uses_streams: bool,
        shrinks: bool,
        evens_channels: bool = False,
        refits: bool = True,
    ) -> None: ...

class Affine:
    weight: Tensor
    bias: list[float]

class Dyt:
    alpha: float
    shift: float
    weight: list[float]
    bias: list[float]

class Slope:
    alpha: float
    gain: float
    shift: float

class CarriedStream:
    stream: Stream
    is_centred: bool
    eps: float
    encode: Tensor | None
    entrance: Slope
    squares: list[list[float]]
    decode: Tensor | None
    kept: dict[int, Slope]
    exit: Affine | None
    channel_scales: Tensor | None

class EvenStream:
    stream: Stream
    encode: Tensor | None
    exit: Affine | None

class Conversion:
    layers: dict[int, Dyt]
    carried: list[CarriedStream]
    evened: list[EvenStream]
    streams: list[Stream]

class Texts:
    ids: list[int]
    length: int
    is_among_few: bool

BATCHES_FOR_ROUGH_CURVES: int

def plan(graph: Graph, norms: Sequence[Norm], options: Options, /) -> list[Stream]: ...
def tokens_wanted(streams: Sequence[Stream], carries: bool, /) -> int: ...
def most_tokens(width: int, /) -> int: ...
def stride_of_few(tokens: int, width: int, /) -> int: ...
def is_running_text(stream: Stream, /) -> bool: ...
def more_texts(
    tokens: Sequence[int], longest: int, vocabulary: int, positions: int, /
) -> list[Texts]: ...
def beats(first: Sequence[float], second: Sequence[float], /) -> bool: ...
def is_in_doubt(fit: Sequence[float], swap: Sequence[float], /) -> bool: ...
def prefers_second(
    first: Sequence[float], second: Sequence[float], swap: Sequence[float], /
) -> bool: ...
def prefers_carrier(
    carrier: Sequence[float], rough_curves: Callable[[], float], curves: Callable[[], float], /
) -> bool: ...
def convert(
    front_end: object,
    algebra: object,
    graph: Graph,
    norms: Sequence[Norm],
    options: Options,
    progress: Callable[[int], None],
    /,
) -> Conversion: ...
