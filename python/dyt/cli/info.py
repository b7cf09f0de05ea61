"""dyt info"""

import platform

import dyt
from dyt.common.tables import Table


def info() -> None:
    """Show the versions, and which kernels are in use."""
    import torch

    from dyt._core.layer import backends, cuda_architectures
    from dyt.ops import first_use, node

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
        ("cuda path", first_use.cuda_status()),
        ("other devices", "the plain formula, in torch operations"),
    )
    print(Table((), rows, numeric=False))
