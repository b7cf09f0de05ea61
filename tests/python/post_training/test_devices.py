"""Batches are made on the CPU, and the model may be elsewhere. tests/cuda tries a real card."""

import contextlib

import pytest
import torch
import transformers
from trained_models import command, save

from dyt.common.dtypes import fast_dtype
from dyt.data import datasets


class Unmoved(torch.Tensor):
    """Stands for a tensor on another device than the model, until it is moved."""

    def to(self, *arguments, **options):
        return self.as_subclass(torch.Tensor).to(*arguments, **options)

    def cpu(self):
        return self.to("cpu")


@pytest.mark.parametrize("arguments", [["probe"], ["convert", "--minutes", 0.003]])
def test_every_batch_is_moved_before_the_model_sees_it(monkeypatch, tmp_path, arguments):
    padded, forward, seen = datasets._padded, transformers.BertModel.forward, set()

    def unmoved(*rows):
        return {key: value.as_subclass(Unmoved) for key, value in padded(*rows).items()}

    def watched(model, **inputs):
        seen.add(type(inputs["input_ids"]))
        return forward(model, **inputs)

    monkeypatch.setattr(datasets, "_padded", unmoved)
    monkeypatch.setattr(transformers.BertModel, "forward", watched)
    result = command(*arguments, save("bert", tmp_path / "model"), "-o", tmp_path / "out")
    assert result.exit_code in (0, 3), result.output
    assert seen == {torch.Tensor}


def test_the_models_own_gpu_is_asked_whether_it_has_bfloat16(monkeypatch):
    current = [0]

    @contextlib.contextmanager
    def selecting(device):
        current.append(device.index)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", selecting)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: current[-1] == 1)
    assert [fast_dtype(torch.device("cuda", i)) for i in (0, 1)] == [torch.float32, torch.bfloat16]
