import copy
import functools
import json
import warnings

import pytest
import torch
import transformers
from model_zoo import noise, tiny_llama, tokens
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import dyt


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("channels_first", [False, True])
def test_the_readings_are_plain_numbers_that_match_torch(dtype, channels_first):
    model = nn.ModuleDict({"norm": dyt.DyT(8, 0.75, channels_first=channels_first)})
    x = (2 * noise(4, 8, 8) + 1).to(dtype).mT
    with dyt.Monitor(model) as monitor:
        model["norm"](x)
    assert json.loads(json.dumps(monitor.metrics())) == {
        "dyt/norm/alpha": 0.75,
        "dyt/norm/inverse_std": pytest.approx(1 / x.double().std(correction=0).item()),
        "dyt/norm/saturated": ((0.75 * x.double()).abs() > 2).double().mean().item(),
    }


def test_the_sample_of_a_large_input_is_fair_to_the_first_token():
    layer, x = dyt.DyT(64), noise(512, 16, 64)
    x[:, 0] = 1000
    with dyt.Monitor(layer) as monitor:
        layer(x)
    assert monitor.metrics()["dyt/saturated"] == pytest.approx(1 / 16, abs=0.01)


def test_only_every_nth_training_pass_of_the_watched_model_is_read():
    layer = dyt.DyT(2, 0.01)
    signs = torch.tensor([1.0, -1.0])
    with dyt.Monitor(layer, every=3) as monitor:
        spreads = []
        for size in range(1, 6):
            layer.train()(size * signs)
            layer.eval()(50 * signs)
            copy.deepcopy(layer).train()(50 * signs)
            spreads.append(1 / monitor.metrics()["dyt/inverse_std"])
    assert spreads == pytest.approx([1, 1, 1, 4, 4])
    assert not layer._forward_pre_hooks


def test_a_model_that_is_compiled_whole_is_read_also_after_its_first_step():
    model, x = nn.Sequential(dyt.DyT(8), nn.Linear(8, 8), dyt.DyT(8)), noise(4, 8)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    compiled(x).sum().backward()
    with dyt.Monitor(compiled, every=2) as monitor:
        for size in (1, 0.5, 0.25):
            compiled(size * x).sum().backward()
    spreads = {entry["step"]: 1 / entry["dyt/0/inverse_std"] for entry in monitor.history}
    spread = x.std(correction=0).item()
    assert spreads == pytest.approx({0: spread, 2: spread / 4})


def test_the_most_saturated_call_of_a_shared_layer_counts():
    layer = dyt.DyT(8)
    model = nn.Sequential(layer, nn.Threshold(2, 100), layer, layer)
    with pytest.warns(RuntimeWarning, match="collapsing"), dyt.Monitor(model) as monitor:
        model(noise(4, 8))
    assert monitor.metrics()["dyt/0/saturated"] == 1


def test_selective_checkpointing_and_torch_func_work_while_it_is_open():
    model, x = nn.Sequential(nn.Linear(8, 8), dyt.DyT(8)), noise(3, 4, 8)
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    gradient = torch.func.vmap(torch.func.grad(lambda x: model(x).sum()))
    expected = gradient(x)
    with dyt.Monitor(model, every=1) as monitor:
        checkpoint(model, x, use_reentrant=False, context_fn=contexts).sum().backward()
        torch.testing.assert_close(gradient(x), expected)
    wanted = pytest.approx(1 / model[0](x).std(correction=0).item())
    assert [entry["dyt/1/inverse_std"] for entry in monitor.history] == [wanted] * 2


def test_a_run_with_norms_is_drawn_beside_one_with_dyt():
    runs, x = [], noise(4, 8)
    for layer in (dyt.DyT(8, 0.25), nn.LayerNorm(8)):
        model = nn.Sequential(layer)
        with dyt.Monitor(model, every=1) as monitor:
            for size in (1, 2):
                model(size * x)
        runs.append(monitor)
        points = torch.tensor(dyt.plot_curves(model, x).axes[0].collections[0].get_offsets().data)
        drawn, wanted = points[points[:, 0].argsort(), 1], model(x).flatten()[x.flatten().argsort()]
        torch.testing.assert_close(drawn.float(), wanted)
    lines = {line.get_label(): line.get_ydata() for line in dyt.plot_alphas(*runs).axes[0].lines}
    inverse = pytest.approx([share / x.std(correction=0).item() for share in (1, 0.5)])
    assert {name: list(y) for name, y in lines.items()} == {
        "alpha": [0.25, 0.25],
        "1 / std": inverse,
        "1 / std, run 2": inverse,
    }


def test_a_long_history_is_thinned_evenly(monkeypatch):
    monkeypatch.setattr("dyt.scratch.monitoring._LONGEST_HISTORY", 4)
    layer = dyt.DyT(2)
    with dyt.Monitor(layer, every=1) as monitor:
        for _ in range(13):
            layer(noise(2))
    assert [entry["step"] for entry in monitor.history] == [0, 4, 8, 12]


def test_the_callback_watches_the_model_that_a_trainer_builds(tmp_path):
    callback, unused = dyt.Monitor.callback(every=1), dyt.convert(tiny_llama())
    trainer = transformers.Trainer(
        args=transformers.TrainingArguments(tmp_path, max_steps=2, logging_steps=1, use_cpu=True),
        train_dataset=[{"input_ids": ids, "labels": ids} for ids in tokens()],
        model_init=lambda: copy.deepcopy(unused),
        callbacks=[callback],
    )
    with pytest.warns(RuntimeWarning, match="read nothing"), dyt.Monitor(unused):
        trainer.train()
    assert len(callback.monitor.history) == 2
    assert trainer.state.log_history[0]["dyt/model.norm/alpha"] == unused.model.norm.alpha.item()


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="no DyT layer or norm"):
        dyt.Monitor(nn.Linear(4, 4))
    with pytest.raises(ValueError, match="every must be"):
        dyt.Monitor(dyt.DyT(4), every=0)


def train_on_skewed_pairs(recipe):
    """Returns the late loss, and each warning with its step. A pair's tokens are equal."""
    model = tiny_llama(hidden_size=64, intermediate_size=256, num_hidden_layers=4)
    optimizer = torch.optim.AdamW(dyt.param_groups(dyt.convert(model, recipe=recipe), 0.1), 4e-3)
    frequencies, losses, warned = 1 / torch.arange(1.0, 65), [], []
    with dyt.Monitor(model.train(), every=1):
        for step in range(50):
            text = torch.multinomial(frequencies, 64, True).view(8, 8).repeat_interleave(2, 1)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", RuntimeWarning)
                loss = model(text, labels=text).loss
            warned += [(step, str(w.message)) for w in caught if w.category is RuntimeWarning]
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return sum(losses[-10:]) / 10, warned


def test_a_real_collapse_is_reported_once_and_early_and_auto_avoids_it():
    collapsed_loss, ((step, message),) = train_on_skewed_pairs("llm")
    assert 0 < step < 25
    assert "collapsing" in message
    loss, warned = train_on_skewed_pairs("auto")
    assert not warned
    assert loss < collapsed_loss - 0.3
