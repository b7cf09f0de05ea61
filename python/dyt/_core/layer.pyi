from torch import Tensor

from dyt.ops.formula import Form

_Gradients = tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]

def forward(
    x: Tensor,
    alpha: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    shift: Tensor | None,
    form: Form,
    /,
) -> Tensor | None: ...
def add_forward(
    residual: Tensor,
    x: Tensor,
    alpha: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    shift: Tensor | None,
    form: Form,
    /,
) -> tuple[Tensor, Tensor] | None: ...
def backward(
    dy: Tensor,
    x: Tensor,
    alpha: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    shift: Tensor | None,
    form: Form,
    /,
) -> _Gradients | None: ...
def backend() -> str: ...
def backends() -> list[str]: ...
def set_backend(name: str, /) -> None: ...
def cuda_architectures() -> str: ...
def set_huge_pages(enabled: bool, /) -> bool: ...
def borrowed() -> object: ...
