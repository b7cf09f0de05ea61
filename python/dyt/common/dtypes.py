"""Which dtypes go together in a layer, and which one long work computes in."""

import torch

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
        supported = getattr(torch.cpu, "_is_avx512_bf16_supported", None)
        native = device.type == "cpu" and supported is not None and supported()
    return torch.bfloat16 if native else torch.float32
