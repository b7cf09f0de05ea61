"""Compares the CUDA kernels with the formula before the layer relies on them.

A variant is a device, a dtype and a squash. Its trial covers every kernel that it can reach:
forward, the fused add and backward, channels last and first, with wide accesses and without, and
the general form, which has an alpha for each channel and a weight for each example.
The layer with a shift and the one without share their kernels.
"""

import itertools
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from dyt._core import layer as kernel
from dyt.common.dtypes import HALF_DTYPES
from dyt.ops.checks import PLAIN_TYPES
from dyt.ops.formula import SQUASHES, Form, formula

_DTYPES = (torch.float32, *HALF_DTYPES)
# (shape, channels_first). Each has several blocks, and a last one that is not full.
_TRIALS = (((37, 264), False), ((37, 33), False), ((18, 3, 264), True), ((18, 3, 33), True))
_GRADIENTS = [f"the gradient of {name}" for name in ("x", "alpha", "weight", "bias", "shift")]

# What is wrong with each variant that was tried; "" if nothing is.
_faults: dict[tuple[int, torch.dtype, str], str] = {}
_causes_told: set[str] = set()
_lock = threading.Lock()
_BUILT = bool(kernel.cuda_architectures())


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


def _comparisons(
    like: Tensor, squash: str, shape: tuple[int, ...], channels_first: bool, is_general: bool
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each result's name, the kernel's value, and the formula's in float64 on the CPU."""
    generator = torch.Generator().manual_seed(0)

    def draw(*sizes: int) -> Tensor:
        # Eighths are exact in every dtype, and so are their sums.
        return torch.randint(-20, 21, sizes, generator=generator, device="cpu").double() / 8

    x, other, weight, bias = draw(*shape), draw(*shape), draw(shape[1]), draw(shape[1])
    # With or without this shift, no eighth takes hardtanh to a corner, where it has no slope.
    alpha, shift = (x.new_tensor([value]) for value in (0.625, 41 / 128))
    channels = shape[1]
    if is_general:
        alpha, shift = alpha * (-1) ** torch.arange(channels, device="cpu"), shift.repeat(channels)
        weight = draw(shape[0], channels, *[1] * (len(shape) - 2))
    inputs: list[Any] = [x, alpha, weight, bias, shift if channels_first else None]
    form: Form = ((channels,), channels_first, squash)
    # Between them, the trials have a shift and none, and parameters in x's dtype and in float32.
    dtypes = [like.dtype, *4 * [torch.float32 if channels_first else like.dtype]]
    sent = [t if t is None else t.to(like.device, d) for t, d in zip(inputs, dtypes, strict=True)]
    arguments: Any = (*sent, form)
    other_sent = other.to(like.device, like.dtype)
    y = kernel.forward(*arguments)
    added = kernel.add_forward(other_sent, *arguments)
    gradients = kernel.backward(other_sent, *arguments)
    if y is None or added is None or gradients is None:
        raise RuntimeError("the kernels do not take this device's tensors")

    leaves = [t.requires_grad_() for t in inputs if t is not None]
    right = formula(x, alpha, weight, bias, inputs[4], form)
    yield "y", y, right
    yield "the sum", added[1], x + other
    yield "y of the sum", added[0], formula(x + other, alpha, weight, bias, inputs[4], form)
    found = [gradient for gradient in gradients if gradient is not None]
    yield from zip(_GRADIENTS, found, torch.autograd.grad(right, leaves, other), strict=False)


def _agrees(found: Tensor, right: Tensor, terms: int) -> bool:
    """One rounding, and the arithmetic's error on a sum of that many terms. NaN fails."""
    rounding = torch.finfo(found.dtype).eps
    arithmetic = 4e-4 if found.dtype == torch.bfloat16 else 1e-5
    return torch.allclose(found.cpu().double(), right.detach(), rounding, arithmetic * terms**0.5)


def _find_fault(like: Tensor, squash: str) -> str:
    # The caller may be in any grad mode, or in a checkpoint that counts the tensors saved.
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(_unchanged, _unchanged),
    ):
        try:
            for (shape, first), is_general in itertools.product(_TRIALS, (False, True)):
                for name, found, right in _comparisons(like, squash, shape, first, is_general):
                    if not _agrees(found, right, torch.Size(shape).numel() // right.numel()):
                        return f"{name} disagrees with the formula for the shape {shape}"
        except torch.OutOfMemoryError:
            raise  # this says nothing about the kernels
        except RuntimeError as error:
            return str(error).partition("\n")[0] or repr(error)
    return ""


def _label(dtype: torch.dtype, squash: str) -> str:
    return f"{squash} in {str(dtype).removeprefix('torch.')}"


def _try(x: Tensor, squash: str) -> bool:
    if not _BUILT or torch.version.hip or x.dtype not in _DTYPES or squash not in SQUASHES:
        return False
    # A trial waits for its results, which a capture forbids. The next call outside one tries.
    with torch.cuda.device_of(x):
        if torch.cuda.is_current_stream_capturing():
            return False
    variant = (x.get_device(), x.dtype, squash)
    with _lock:
        warned = any(_faults.values())
        if variant not in _faults:
            _faults[variant] = _find_fault(x, squash)
    if _faults[variant] and not warned:
        warnings.warn(
            f"dyt's CUDA kernels for {_label(x.dtype, squash)} failed their trial on {x.device}: "
            f"{_faults[variant]}. DyT uses the slower plain formula for this and any other "
            "variant that fails; `dyt info` lists them.",
            RuntimeWarning,
            stacklevel=2,
        )
    return not _faults[variant]


def trusted(x: Tensor, squash: str) -> bool:
    """Whether the kernels may serve this CUDA tensor. A variant's first use is its trial."""
    fault = _faults.get((x.get_device(), x.dtype, squash))
    return _try(x, squash) if fault is None else not fault


def _cause(x: Tensor, squash: str) -> str:
    if not x.is_cuda or torch.version.hip:
        return "dyt has kernels only for NVIDIA's GPUs"
    if not _BUILT:
        return "dyt was built without its CUDA kernels; install it again where it finds nvcc"
    if type(x) not in PLAIN_TYPES:
        return f"the kernels take no {type(x).__name__}"
    if x.dtype not in _DTYPES:
        return f"the kernels take no {x.dtype}"
    if (x.get_device(), x.dtype, squash) not in _faults:
        return "its first call came inside a graph capture; call it once before capturing"
    return "a parameter is strided, a subclass or of another 16-bit type, or a view is negative"


def warn_of_formula(x: Tensor, squash: str) -> None:
    """Say why this GPU tensor gets no kernel, once for each cause. A failed trial has said so."""
    cause = _cause(x, squash)
    if cause not in _causes_told and not _faults.get((x.get_device(), x.dtype, squash)):
        _causes_told.add(cause)
        message = f"DyT uses the slower plain formula on {x.device}, since {cause}."
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def faults(like: Tensor) -> dict[str, str]:
    """Try every variant on this tensor's device, and say what is wrong with those that fail."""
    found = {
        _label(dtype, squash): _find_fault(like.to(dtype), squash)
        for dtype in _DTYPES
        for squash in SQUASHES
    }
    return {label: fault for label, fault in found.items() if fault}


def cuda_path(x: Tensor) -> str:
    """Put every kernel through its trial on the device of x, and say what the layer will use."""
    gpu = f"{x.device}, {torch.cuda.get_device_name(x.device)}"
    found = faults(x)
    if not found:
        return f"the CUDA kernels, which agree with the formula on {gpu}"
    return f"the plain formula on {gpu}, for {', '.join(found)}: {next(iter(found.values()))}"


def cuda_status() -> str:
    if not kernel.cuda_architectures():
        return "the plain formula: this build has no CUDA kernels; reinstall with nvcc on PATH"
    if torch.version.hip or not torch.cuda.is_available():
        return "not in use: PyTorch sees no NVIDIA GPU"
    return cuda_path(torch.empty(0, device="cuda"))
