recipes: tuple[str, ...]
roles: tuple[str, ...]

class Stream:
    def __init__(
        self,
        width: int,
        depth: int = 0,
        reads_tokens: bool = False,
        embedding_rms: float = 0.0,
        follows_norms: bool = False,
        zeroed_branches: bool = False,
    ) -> None: ...

def start(
    recipe: str,
    stream: Stream,
    role: str,
    weight_is_fixed: bool = False,
    input_rms: float = 0.0,
    position: int = 0,
) -> tuple[float, float]: ...
def stream_scale(recipe: str, stream: Stream, /) -> float: ...
def alpha_step(stream: Stream, role: str, /) -> float: ...
def choose(stream: Stream, /) -> tuple[str, str]: ...
