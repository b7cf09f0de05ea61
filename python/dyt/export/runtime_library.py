"""Finds the library of dyt's operators for ONNX Runtime."""

import importlib
from pathlib import Path


def library_path() -> str:
    """Finds the library of custom operators that ONNX Runtime needs to run a fused model.

    Returns:
        The path to pass to `onnxruntime.SessionOptions.register_custom_ops_library`.

    Raises:
        FileNotFoundError: dyt was built without it.

    Examples:
        >>> import dyt.onnx, onnxruntime
        >>> options = onnxruntime.SessionOptions()
        >>> options.register_custom_ops_library(dyt.onnx.library_path())
    """
    path = Path(importlib.import_module("dyt._core").__file__ or "").with_name(
        "libdyt_onnxruntime.so"
    )
    if not path.is_file():
        raise FileNotFoundError(
            "this build of dyt has no operators for ONNX Runtime; install it again with "
            "-C cmake.define.DYT_ONNXRUNTIME_INCLUDE_DIR=FOLDER, where FOLDER holds "
            "onnxruntime_c_api.h (conda-forge's onnxruntime-cpp has it)"
        )
    return str(path)
