"""dyt info"""

import platform

import torch

import dyt
from dyt._core.layer import backends, cuda_architectures
from dyt.common.tables import Table
from dyt.ops import first_use, node


def cuda_path(x: torch.Tensor) -> str:
    """Put every kernel through its trial on the device of x, and say what the layer will use."""
    gpu = f"{x.device}, {torch.cuda.get_device_name(x.device)}"
    faults = first_use.faults(x)
    if not faults:
        return f"the CUDA kernels, which agree with the formula on {gpu}"
    return f"the plain formula on {gpu}, for {', '.join(faults)}: {next(iter(faults.values()))}"


def _cuda_status() -> str:
    if not cuda_architectures():
        return "the plain formula: this build has no CUDA kernels; reinstall with nvcc on PATH"
    if torch.version.hip or not torch.cuda.is_available():
        return "not in use: PyTorch sees no NVIDIA GPU"
    return cuda_path(torch.empty(0, device="cuda"))


def info() -> None:
    """Show the versions, and which kernels are in use."""
    rows = (
        ("dyt", dyt.__version__),
        ("torch", torch.__version__),
        ("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"),
        ("back end", dyt.backend()),
        ("available", ", ".join(backends())),
        ("threads", f"{torch.get_num_threads()} (PyTorch's own)"),
        (
            "autograd",
            "the node in C++" if node.load() else "the node in Python; see build-node",
        ),
        ("cuda build", cuda_architectures() or "none"),
        ("cuda path", _cuda_status()),
        ("other devices", "the plain formula, in torch operations"),
    )
    print(Table((), rows, numeric=False))
