"""All that dyt uses of PyTorch beyond its documented interface. A test holds each name.

The modules of dyt also override `_apply`, `_save_to_state_dict` and `_load_from_state_dict`.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

TorchDispatchMode = _python_dispatch.TorchDispatchMode
BatchNorm = nn.modules.batchnorm._BatchNorm
InstanceNorm = nn.modules.instancenorm._InstanceNorm
Convolution = nn.modules.conv._ConvNd

is_transformed = torch._C._are_functorch_transforms_active
is_tracing = torch._C._is_tracing
copy_each = torch._foreach_copy_
has_storage = torch._C._has_storage
below_autograd = torch._C._AutoDispatchBelowAutograd
# `autograd.Function.apply`, without the microseconds of Python that older torch puts round it.
raw_apply = vars(torch._C._FunctionBase)["apply"]

# Keys of a module's `__dict__`.
PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
CALL_HOOKS = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_backward_pre_hooks",
    "_backward_hooks",
    "_is_full_backward_hook",
)
_GLOBAL_FORWARD_HOOKS = nn.modules.module._global_forward_hooks
_GLOBAL_FORWARD_PRE_HOOKS = nn.modules.module._global_forward_pre_hooks
_GLOBAL_BACKWARD_HOOKS = nn.modules.module._global_backward_hooks
_GLOBAL_BACKWARD_PRE_HOOKS = nn.modules.module._global_backward_pre_hooks
_MODULE_MEMBERS = vars(nn.Module)
_MODULE_CALL = nn.Module._wrapped_call_impl  # Tracers put their own in the place of `__call__`.
_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")


def is_watched() -> bool:
    """Whether a dispatch mode, a transform or a tracer would miss what the kernel does."""
    return (
        _python_dispatch._is_in_torch_dispatch_mode
        or is_transformed()
        or is_tracing()
        or forward_ad._current_level >= 0
    )


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


def is_exporting() -> bool:
    # Under torch.compile, torch 2.10 takes is_exporting() to be always true, but reads its flag.
    if _HAS_EXPORT_FLAG:
        return bool(torch.compiler._is_exporting_flag)  # type: ignore[attr-defined, unused-ignore]
    return torch.compiler.is_exporting()


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Hides operations from dispatch modes and from the transforms of torch.func."""
    with _python_dispatch._disable_current_modes(), torch._C._DisableFuncTorch():
        yield


@contextlib.contextmanager
def on_the_kernel() -> Iterator[None]:
    """A DyT runs its kernel under the dispatch modes that are active, which then do not see it."""
    was_watched = _python_dispatch._is_in_torch_dispatch_mode
    _python_dispatch._is_in_torch_dispatch_mode = False
    try:
        yield
    finally:
        _python_dispatch._is_in_torch_dispatch_mode = was_watched


def name_of(operator: Any) -> str:
    """Without its overload, and the same for its in-place form."""
    return str(operator.name()).removeprefix("aten::").partition(".")[0].removesuffix("_")


def schema_of(operator: Any) -> Any:
    """None for a higher-order operator."""
    return getattr(operator, "_schema", None)


@contextlib.contextmanager
def keeping_thread_state(device: torch.device) -> Iterator[None]:
    """Within it another coroutine may run, and leave what PyTorch keeps for each thread changed.

    Dispatch modes and torch.compile are off meanwhile.
    """
    frames: Any = torch._C._dynamo.eval_frame
    compiling = frames.set_eval_frame(None)
    modes = torch.overrides._get_current_function_mode_stack()
    autocast_dtype = torch.get_autocast_dtype(device.type)
    try:
        # On exit, any mode restores the flag that `is_watched` reads, and inference_mode restores
        # grad mode and the dispatch keys, which say whether autocast is on.
        with (
            TorchDispatchMode(),
            _python_dispatch._disable_current_modes(),
            torch.inference_mode(torch.is_inference_mode_enabled()),
        ):
            yield
    finally:
        torch.set_autocast_dtype(device.type, autocast_dtype)
        while torch._C._len_torch_function_stack():
            torch.overrides._pop_mode()
        for mode in modes:
            torch.overrides._push_mode(mode)
        frames.set_eval_frame(compiling)


def children_of(module: nn.Module) -> dict[str, Any]:
    return module._modules


def parameters_of(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffers_of(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def forward_hooks_of(module: nn.Module) -> dict[int, Any]:
    return module._forward_hooks


def forward_pre_hooks_of(module: nn.Module) -> dict[int, Any]:
    return module._forward_pre_hooks


def has_no_call_hook(module: nn.Module) -> bool:
    """Whether `nn.Module.__call__` would do nothing but call its `forward`."""
    own = module.__dict__
    return not (
        own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or _GLOBAL_FORWARD_HOOKS
        or _GLOBAL_FORWARD_PRE_HOOKS
        or _GLOBAL_BACKWARD_HOOKS
        or _GLOBAL_BACKWARD_PRE_HOOKS
        or "_compiled_call_impl" in own
        or _MODULE_MEMBERS["__call__"] is not _MODULE_CALL
        or is_tracing()
    )


def only_runs_forward(module: nn.Module) -> bool:
    """Whether calling it does nothing but call its class's `forward`."""
    is_usual = "forward" not in vars(module) and type(module).__call__ is _MODULE_CALL
    return is_usual and has_no_call_hook(module)


def load_pre_hooks_of(module: nn.Module) -> dict[int, Any]:
    return module._load_state_dict_pre_hooks


def has_state_dict_hook(module: nn.Module, hook: object) -> bool:
    """One that runs after saving or after loading."""
    tables = (module._state_dict_hooks, module._load_state_dict_post_hooks)
    return any(hook in table.values() for table in tables)


def metadata_of(state_dict: Any) -> dict[str, Any]:
    return getattr(state_dict, "_metadata", {})


def is_fsdp_managed(module: nn.Module) -> bool:
    return bool(getattr(module, "_is_fsdp_managed_module", False))


def synchronised_parameters(wrapper: nn.parallel.DistributedDataParallel) -> list[Tensor]:
    return list(wrapper._module_parameters)


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside what `torch.compile` returned."""
    return children_of(module).get("_orig_mod", module)  # type: ignore[no-any-return]


def has_loaded_compiler() -> bool:
    return "torch._dynamo" in sys.modules


def on_each_assignment(hook: Callable[..., nn.Module | None]) -> None:
    """Runs hook(owner, name, child) before any module gets a submodule.

    Dynamo must not compile it: the owner may be Dynamo's own, and half built. torch.compiler's
    `disable` would import the compiler, which takes seconds.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(hook.__code__, frames._FrameExecStrategy(skip, skip))
    nn.modules.module.register_module_module_registration_hook(hook)  # type: ignore[arg-type]


def inductor_metrics() -> Any:
    from torch._inductor import metrics

    return metrics


def has_bfloat16_cpu() -> bool:
    return bool(torch.cpu._is_avx512_bf16_supported())
