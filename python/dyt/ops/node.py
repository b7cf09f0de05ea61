"""The autograd node in C++, which spares a training step the time of the one in Python.

It depends on torch's C++ ABI, so it is compiled on the user's machine, when they ask for it.
"""

import hashlib
import importlib.util
import shutil
import sys
import sysconfig
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from dyt._core.layer import borrowed
from dyt.common.files import replacing

_NAME = "dyt_node"
_SOURCES = Path(str(sys.modules["dyt._core"].__file__)).with_name("node")


def _folder() -> Path:
    return Path(torch.hub.get_dir()).with_name("dyt")


def path() -> Path:
    """Named by all that the binary depends on, so that no stale one is loaded."""
    digest = hashlib.sha256(f"{torch.__version__} {torch.version.git_version}".encode())
    for source in sorted(_SOURCES.rglob("*.*")):
        digest.update(source.read_bytes())
    return _folder() / f"node-{digest.hexdigest()[:16]}{sysconfig.get_config_var('EXT_SUFFIX')}"


def build() -> Path:
    from torch.utils import cpp_extension

    with tempfile.TemporaryDirectory() as scratch:
        module = cpp_extension.load(
            _NAME,
            [str(_SOURCES / "node.cpp")],
            extra_cflags=["-O2", "-std=c++20"],
            extra_include_paths=[str(_SOURCES)],
            build_directory=scratch,
        )
        _folder().mkdir(parents=True, exist_ok=True)
        with replacing(path()) as draft:
            shutil.copyfile(module.__file__, draft)
    return path()


def _load() -> Callable[..., Tensor | None] | None:
    if not (_folder().is_dir() and (file := path()).exists()):
        return None
    spec = importlib.util.spec_from_file_location(_NAME, file)
    assert spec is not None
    try:
        module = importlib.util.module_from_spec(spec)
    except ImportError as error:
        warnings.warn(f"{error}; run dyt build-node again", RuntimeWarning, stacklevel=1)
        return None
    module.connect(borrowed())
    function: Callable[..., Tensor | None] = module.apply
    return function


node_apply = _load()
