"""Transformers without normalisation: y = weight * tanh(alpha * x) + bias."""

import importlib
from typing import TYPE_CHECKING, Any

from dyt.former_names import register_former_names

register_former_names()

if TYPE_CHECKING:
    from dyt.api import *  # noqa: F403
else:
    # PyTorch takes seconds to load, and `dyt --help` needs none of it.
    def __getattr__(name: str) -> Any:
        if name.startswith("_") and name not in ("__all__", "__version__"):
            raise AttributeError(f"module 'dyt' has no attribute {name!r}")
        api = importlib.import_module("dyt.api")
        globals().update({each: getattr(api, each) for each in api.__all__}, __all__=api.__all__)
        if name not in globals():
            raise AttributeError(f"module 'dyt' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})
