"""Whole models on a card. The oracle is the same work on the CPU."""

import copy
import json
import os

import pytest
import torch

import dyt

pytest.importorskip("transformers")
pytest.importorskip("typer")

from model_zoo import tiny_llama, tokens
from trained_models import Stack, batches, command, save

pytestmark = pytest.mark.skipif("DYT_TEST_CORE" in os.environ, reason="needs a card")


def train(model, steps=20, autocast=False):
    words = tokens().to(model.device)
    optimizer = torch.optim.AdamW(dyt.param_groups(model, 0.1), lr=1e-3)
    assert not dyt.check(model, {"input_ids": words}, optimizer)
    losses = []
    with dyt.Monitor(model.train()) as monitor:
        for _ in range(steps):
            with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast):
                loss = model(input_ids=words, labels=words).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return losses, monitor.metrics()


def on_card(data):
    return [{name: value.cuda() for name, value in batch.items()} for batch in data]


@pytest.mark.parametrize(("autocast", "tolerance"), [(False, 1e-3), (True, 3e-2)])
def test_a_model_converted_on_the_card_trains_as_on_the_cpu(autocast, tolerance):
    model = tiny_llama()
    losses, readings = train(dyt.convert(copy.deepcopy(model).cuda()), autocast=autocast)
    right_losses, right_readings = train(dyt.convert(model))
    assert losses[-1] < losses[0]
    assert losses == pytest.approx(right_losses, rel=tolerance)
    assert readings == pytest.approx(right_readings, rel=tolerance, abs=0.02)


def test_probing_finds_the_curves_that_it_finds_on_the_cpu():
    found, right = (dyt.probe(model, batches()) for model in (Stack().cuda(), Stack()))
    assert [norm.std for norm in found] == pytest.approx([norm.std for norm in right], rel=1e-4)


def test_calibration_finds_the_values_that_it_finds_on_the_cpu():
    found = dyt.calibrate(
        Stack().cuda(), batches(), method="curve"
    )  # The batches may stay on the CPU.
    right = dyt.calibrate(Stack(), batches(), method="curve")
    assert all(parameter.is_cuda for parameter in found.parameters())
    torch.testing.assert_close(found.cpu().state_dict(), right.state_dict(), rtol=1e-3, atol=1e-3)


def test_distillation_recovers_from_a_wrong_start():
    teacher, data = Stack().cuda(), on_card(batches(8))
    student = dyt.calibrate(copy.deepcopy(teacher), data, method="curve")
    student.norms[0].alpha.data *= 8
    x = batches(1, seed=9)[0]["x"].cuda()
    before = (student(x) - teacher(x)).square().mean()
    dyt.distill(student, teacher, data, steps=60, learning_rate=0.03)
    assert (student(x) - teacher(x)).square().mean() < before / 3


@torch.no_grad()
def test_folding_leaves_the_output_unchanged():
    model = dyt.calibrate(Stack().cuda(), on_card(batches()), method="curve")
    example, unseen = on_card(batches(2, seed=9))
    before = model(**unseen)
    dyt.fold(model, example)
    assert all(norm.weight is None for norm in model.norms)
    torch.testing.assert_close(model(**unseen), before, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_the_command_takes_the_card_and_its_model_loads_on_the_cpu(tmp_path, family):
    source, out = save(family, tmp_path / "model"), tmp_path / "out"
    result = command("convert", source, "-o", out, "--minutes", 0.01, "--json")
    assert result.exit_code in (0, 3), result.output
    record, model = json.loads(result.stdout), dyt.from_pretrained(out)
    assert record["device"].startswith("cuda")
    alphas = {name: model.get_submodule(name).alpha.item() for name in record["replaced"]}
    assert alphas == {name: layer["alpha"] for name, layer in record["replaced"].items()}
