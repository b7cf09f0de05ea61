"""Chooses the dtype of the matrix products in long work."""

import torch

HALF_DTYPES = (torch.bfloat16, torch.float16)


def fast_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware multiplies it; emulated, it is slower than float32."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        supported = getattr(torch.cpu, "_is_avx512_bf16_supported", None)
        native = device.type == "cpu" and supported is not None and supported()
    return torch.bfloat16 if native else torch.float32
