"""The autograd node in C++, which spares a training step the time of the one in Python.

It depends on torch's C++ ABI, so it is compiled on the user's machine, when they ask for it.
The file ends in the digest of the rest, since loading a damaged library can kill the process.
"""

import hashlib
import importlib.util
import os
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
_DIGEST_BYTES = hashlib.sha256().digest_size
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
        library = Path(module.__file__).read_bytes()
        with replacing(path()) as draft:
            draft.write_bytes(library + hashlib.sha256(library).digest())
    return path()


def load() -> Callable[..., Tensor | None] | None:
    """The node's function. None if it is not built, or cannot be used."""
    # Unlike pathlib's, these take a folder that may not be read for an absent one.
    if not (os.path.isdir(_folder()) and os.path.isfile(file := path())):
        return None
    spec = importlib.util.spec_from_file_location(_NAME, file)
    assert spec is not None
    try:
        stored = file.read_bytes()
        if hashlib.sha256(stored[:-_DIGEST_BYTES]).digest() != stored[-_DIGEST_BYTES:]:
            raise ImportError(f"{file} is cut short, damaged or from an earlier release")
        module = importlib.util.module_from_spec(spec)
    except (ImportError, OSError) as error:
        message = f"{error}. DyT uses the slower node in Python; run dyt build-node again"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return None
    module.connect(borrowed())
    function: Callable[..., Tensor | None] = module.apply
    return function
