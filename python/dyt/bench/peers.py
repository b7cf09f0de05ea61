"""What DyT is timed against."""

import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dyt.common.timing import Job
from dyt.common.torch_internals import inductor_metrics


class FourLineDyT(nn.Module):
    """DyT as users write it."""

    def __init__(self, width: int, bias: bool = True) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.tensor(0.5))
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        y = self.weight * torch.tanh(self.alpha * x)
        return y if self.bias is None else y + self.bias


class ModulatedNorm(nn.Module):
    """adaLN, as a DiT writes it."""

    def forward(self, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return nn.functional.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift


def compiled(module: nn.Module, *inputs: Tensor) -> Callable[..., Tensor]:
    """Compiles the module for these inputs, and raises if Inductor's code is scalar or wrong."""
    metrics = inductor_metrics()

    vectorised = metrics.generated_cpp_vec_kernel_count
    fast: Callable[..., Tensor] = torch.compile(module, dynamic=False, fullgraph=True)
    y = fast(*inputs)
    if metrics.generated_cpp_vec_kernel_count == vectorised:
        raise RuntimeError(
            f"torch.compile made no vector code for {type(module).__name__}, so it would be an "
            "unfair peer; check the C++ compiler that Inductor uses"
        )
    if not torch.allclose(y, module(*inputs), rtol=0.05, atol=0.05):
        raise RuntimeError(
            f"the compiled {type(module).__name__} gives other values than the module. Inductor's "
            "cache may hold code for another instruction set; set TORCHINDUCTOR_CACHE_DIR to an "
            "empty folder"
        )
    return fast


def installed(*packages: str) -> bool:
    return all(importlib.util.find_spec(package) for package in packages)


def onnx_options() -> Any:
    """Session options for timing ONNX Runtime in turns with other jobs, on as many threads."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its workers would spin on through the other jobs' turns.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def onnx_layer_norm(x: Tensor) -> Job:
    """ONNX Runtime's LayerNormalization of a float32 matrix, into an output bound beforehand."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    def port(name: str) -> list[Any]:
        return [helper.make_tensor_value_info(name, TensorProto.FLOAT, list(x.shape))]

    constants = [numpy_helper.from_array(torch.randn(x.shape[-1]).numpy(), name) for name in "wb"]
    node = helper.make_node("LayerNormalization", ["x", "w", "b"], ["y"])
    graph = helper.make_graph([node], "norm", port("x"), port("y"), constants)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    session = onnxruntime.InferenceSession(model.SerializeToString(), onnx_options())
    arrays = x.numpy(), torch.zeros_like(x).numpy()
    binding = session.io_binding()
    binding.bind_cpu_input("x", arrays[0])
    binding.bind_ortvalue_output("y", onnxruntime.OrtValue.ortvalue_from_numpy(arrays[1]))

    def job() -> object:
        session.run_with_iobinding(binding)
        return arrays[1]

    return job
