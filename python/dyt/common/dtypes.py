"""Which dtypes go together in a layer, and which one long work computes in."""

import math

import torch
from torch import nn

from dyt.common.torch_internals import has_bfloat16_cpu

HALF_DTYPES = (torch.bfloat16, torch.float16)


def mixes(x: torch.dtype, parameter: torch.dtype) -> bool:
    """The kernels' rule: one dtype, or float32 with a 16-bit type either way round."""
    return x == parameter or any(
        wide == torch.float32 and narrow in HALF_DTYPES
        for wide, narrow in ((x, parameter), (parameter, x))
    )


def fast_dtype(device: torch.device) -> torch.dtype:
    """The dtype for matrix products: bfloat16 if the hardware has it, or else float32."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and has_bfloat16_cpu()
    return torch.bfloat16 if native else torch.float32


def rounding_error(model: nn.Module) -> float:
    """The relative change in an output that the model's narrowest dtype can explain."""
    dtypes = {p.dtype for p in model.parameters() if p.is_floating_point()} | {torch.float32}
    return math.sqrt(max(torch.finfo(dtype).eps for dtype in dtypes))
