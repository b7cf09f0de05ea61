"""Refuses a model that will not fit, before its weights are fetched."""

from __future__ import annotations

import contextlib
from pathlib import Path

import psutil
import torch

from dyt.common.errors import UserError

# A container's limit, under control groups of version 2 and of version 1.
_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def available_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    available: int = psutil.virtual_memory().available
    for limit in _LIMITS:
        with contextlib.suppress(OSError, ValueError):
            available = min(available, int(Path(limit).read_text()))
    return available


def require_memory(name: str, size: int, device: torch.device) -> None:
    if size > (available := available_memory(device)):
        raise UserError(
            f"{name} is too large for memory: this needs about {size / 1e9:,.1f} GB on "
            f"{device}, and {available / 1e9:,.1f} GB are available"
        )
