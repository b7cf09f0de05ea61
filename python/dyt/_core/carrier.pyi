from torch import Tensor

PLAIN: int
MEASURING: int
WIDE: int

class Settings:
    flatness: float
    slack: float
    shift: float
    ridge: float
    first_weight: float
    noise: float
    compensator: float
    copy: float
    def __init__(self, like: Tensor, form: int, /) -> None: ...

class Layer:
    def __init__(self, settings: Settings, spread: float, sigma: float, /) -> None: ...
    @property
    def alpha(self) -> float: ...
    @property
    def gain(self) -> float: ...
    @property
    def shift(self) -> float: ...
    def stretch(self, settings: Settings, factor: float, /) -> None: ...
    def to_offsets(self, sigmas: Tensor, /) -> None: ...
    def token_offsets(self, signal: Tensor, probe: Tensor, sigmas: Tensor, /) -> list[float]: ...

def scales(eigenvalues: list[float], /) -> list[float]: ...
