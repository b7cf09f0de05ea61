"""ONNX Runtime for the tests, with dyt's operators where they are asked for."""

import onnx
import onnxruntime
import pytest
import torch

import dyt.onnx


def library():
    try:
        return dyt.onnx.library_path()
    except FileNotFoundError as error:
        pytest.skip(str(error))


def session(model, *, fused, threads=1):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    if fused:
        library()
        options.register_custom_ops_library(dyt.onnx.library_path())
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def run(loaded, inputs):
    arrays = {name: tensor.numpy() for name, tensor in inputs.items()}
    return [torch.from_numpy(array) for array in loaded.run(None, arrays)]


def operators(path):
    """Each node's type, after its domain if it has one."""
    nodes = onnx.load(path).graph.node
    return [f"{node.domain}.{node.op_type}".lstrip(".") for node in nodes]
