from torch import Tensor

class Summary:
    tokens: int
    std: float
    line_slope: float
    line_offset: float
    line_error: float
    sigma_min: float
    sigma_p05: float
    sigma_median: float
    sigma_p95: float
    sigma_max: float

class ChannelSizes:
    rms: list[float]
    peak: list[float]

class Shape:
    alpha: float
    gain: float
    offset: float
    error: float
    saturated: float
    bend: float

class Curve:
    def __init__(self, centred: bool, channels: int, eps: float, /) -> None: ...
    def add(self, x: Tensor, /) -> None: ...
    def summary(self) -> Summary: ...
    def channels(self) -> ChannelSizes: ...
    def fit_shape(self, squash: str, /) -> Shape: ...
