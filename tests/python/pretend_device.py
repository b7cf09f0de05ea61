"""An accelerator called "pretend": the CPU's memory and kernels, under CUDA's rules.

Operators refuse to mix devices or to take a CPU's generator, and `numpy()` refuses its tensors.
They are plain tensors, so code that asks for a tensor's type or storage sees what a GPU shows.
It says nothing of speed, memory, streams, rounding, or code that asks for CUDA by name.

`register` cannot be undone, and makes it the process's accelerator: call it in a subprocess.
"""

import ctypes
import functools

import torch
from torch import Tensor
from torch.utils import backend_registration, dlpack

NAME = "pretend"
_KEY = "PrivateUse1"
_DLPACK_EXTENSION_DEVICE = 12  # which torch reads as PrivateUse1
_CPU = torch.device("cpu")
_CPU_KERNEL = torch.DispatchKeySet(torch.DispatchKey.CPU)

# These touch only sizes, strides and storages, so the CPU's kernel takes our tensors as they are.
_VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"}
_VIEWS |= {"set_", "is_set_to"}
_INDEXING = {"index", "_index_put_impl_"}  # whose indices may be on the CPU

_open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Backend(backend_registration._DummyBackendModule):
    """What torch finds as `torch.pretend`. Random numbers come from the CPU's generator."""

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)


def _on_device(x):
    """The same memory as a tensor of the device, which keeps it alive."""
    capsule = dlpack.to_dlpack(torch.empty(0, dtype=x.dtype).set_(x.untyped_storage()))
    device_type = _open_capsule(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
    ctypes.c_int32.from_address(device_type).value = _DLPACK_EXTENSION_DEVICE
    return _viewing(torch._C._from_dlpack(capsule), x)


def _on_host(x):
    """The same memory as a tensor of the CPU, for as long as `x` lives."""
    if x.numel() == 0:  # An `out` argument, which the kernel may resize.
        return torch.empty(x.shape, dtype=x.dtype)
    memory = x.untyped_storage()
    same = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), _CPU, memory.nbytes())
    return torch.empty(0, dtype=x.dtype).set_(same, x.storage_offset(), x.shape, x.stride())


def _viewing(x, like):
    place = like.shape, like.stride(), like.storage_offset()
    return torch.ops.aten.as_strided.default.redispatch(_CPU_KERNEL, x, *place)


def _take_over(x, other):
    torch.ops.aten.set_.source_Storage_storage_offset.redispatch(
        _CPU_KERNEL, x, other.untyped_storage(), other.storage_offset(), other.shape, other.stride()
    )


def _resize(x, size, memory_format=None):
    if list(x.shape) != list(size):
        _take_over(x, _on_device(_on_host(x).clone().resize_(size, memory_format=memory_format)))
    return x


def _copy(source, target, non_blocking=False):
    host_source, host_target = (x if x.is_cpu else _on_host(x) for x in (source, target))
    host_target.copy_(host_source)
    return target


def _clone_storage(storage, clone=torch.UntypedStorage.clone):
    """For deepcopy. Python cannot give a device an allocator, and torch crashes with none."""
    if storage.device.type != NAME:
        return clone(storage)
    return torch.empty(0, dtype=torch.uint8, device=NAME).set_(storage).clone().untyped_storage()


def _run_on_host(operator, *args, **kwargs):
    schema, ours = operator._schema, {}

    def lowered(x, argument):
        if isinstance(x, list):
            return [lowered(each, argument) for each in x]
        if isinstance(x, torch.Generator):
            raise RuntimeError(f"Expected a '{NAME}' generator for {schema.name}, but found 'cpu'")
        if isinstance(x, torch.device):
            return _CPU
        if isinstance(x, int | float) and isinstance(argument.type, torch.TensorType):
            # Python gets a number that torch had wrapped, and few operators will wrap it again.
            rewraps = torch._C._should_allow_numbers_as_tensors(operator._opname)
            return x if rewraps else torch.tensor(x)
        if not isinstance(x, Tensor):
            return x
        if not x.is_cpu:
            host = _on_host(x)
            ours[id(host)] = x, host
            return host
        is_scalar = x.dim() == 0 and not argument.is_write
        if is_scalar or (argument.name == "indices" and operator._opname in _INDEXING):
            return x
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {argument.name} of {schema.name} "
            f"is on cpu and others are on {NAME}"
        )

    def lifted(x):
        if isinstance(x, (list, tuple)):
            return type(x)(map(lifted, x))
        if not isinstance(x, Tensor):
            return x
        return ours[id(x)][0] if id(x) in ours else _on_device(x)

    if operator._opname in _INDEXING and args[0].is_cpu:
        raise RuntimeError("indices should be either on cpu or on the same device as the tensor")
    named = {argument.name: argument for argument in schema.arguments}
    result = operator(
        *map(lowered, args, schema.arguments),
        **{k: lowered(x, named[k]) for k, x in kwargs.items()},
    )
    for x, host in ours.values():
        if x.shape != host.shape:
            _take_over(x, _on_device(host))
    return lifted(result)


def _unwatched(kernel):
    """A real kernel's insides are hidden from modes, autocast and autograd."""
    hidden = torch.DispatchKeySet(torch.DispatchKey.Python).add(torch.DispatchKey.AutocastCPU)

    def run(*args, **kwargs):
        with (
            torch._C.DisableTorchFunction(),
            torch._C._ExcludeDispatchKeyGuard(hidden),
            torch._C._AutoDispatchBelowADInplaceOrView(),
        ):
            return kernel(*args, **kwargs)

    return run


def _kernels():
    names = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    names += ["aten::convolution", "aten::convolution_backward"]
    for full_name in (name.removeprefix("aten::") for name in names if name.startswith("aten::")):
        name, _, overload = full_name.partition(".")
        operator = getattr(getattr(torch.ops.aten, name), overload or "default")
        if name in _VIEWS:
            yield full_name, functools.partial(operator.redispatch, _CPU_KERNEL)
        else:
            yield full_name, functools.partial(_run_on_host, operator)
    yield from {"resize_": _resize, "_copy_from": _copy}.items()


@functools.cache
def register():
    """Returns the library of kernels, which the cache keeps alive."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
    torch.UntypedStorage.clone = _clone_storage
    library = torch.library.Library("aten", "IMPL")
    for name, kernel in dict(_kernels()).items():
        library.impl(name, _unwatched(kernel), _KEY)
    return library
