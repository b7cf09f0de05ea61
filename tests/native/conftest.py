"""Tests of dyt-onnx. .ci/native runs them; DYT_ONNX names the program."""

import onnx
import onnx_files
import pytest


@pytest.fixture
def model(tmp_path):
    onnx.save(onnx_files.stack(), path := tmp_path / "model.onnx")
    return path


@pytest.fixture
def data(tmp_path):
    return onnx_files.save_data(onnx_files.values(6, onnx_files.WIDTH), tmp_path / "data")
