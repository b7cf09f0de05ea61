import copy
import json
import weakref

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from trained_models import Stack, batches, build

import dyt


def unexplained(a, b):
    return 1 - torch.corrcoef(torch.stack([a.flatten(), b.flatten()]).double())[0, 1].item() ** 2


def with_extremes(seed, scale=1.0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(6, 20, 16, generator=generator)
    x[:, ::4, 3] *= 40
    return x * scale


@settings(max_examples=12)
@given(st.integers(0, 99), st.floats(0.05, 1e6), st.sampled_from([nn.LayerNorm, nn.RMSNorm]))
def test_figures_match_those_computed_from_the_elements(seed, scale, kind):
    x = with_extremes(seed, scale)
    (curve,) = dyt.probe(Stack(kind, depth=1), [{"x": part} for part in x.split(2)])
    y = kind(16, elementwise_affine=False)(x)
    t = torch.tanh(curve.alpha * x)

    assert curve.tokens == 120
    assert curve.inverse_std == pytest.approx(1 / x.std(correction=0).item(), rel=1e-4)
    assert curve.line_error == pytest.approx(unexplained(x, y), abs=1e-4)
    assert curve.fits["tanh"].error == pytest.approx(unexplained(t, y), abs=1e-3)
    assert curve.fits["tanh"].bend == pytest.approx(unexplained(t, x), abs=1e-3)
    saturated = ((curve.alpha * x).abs() > 2).float().mean().item()
    assert curve.fits["tanh"].saturated == pytest.approx(saturated, abs=3e-3)
    erf = curve.fits["erf"]
    assert erf.error == pytest.approx(unexplained(torch.erf(erf.alpha * x), y), abs=1e-3)
    assert curve.extreme_channels[0].channel == 3
    assert curve.extreme_channels[0].peak == curve.sample.x[0].abs().max() == x.abs().max()


def test_the_model_is_left_as_it_was():
    model = nn.Sequential(nn.BatchNorm1d(12), nn.Dropout(), nn.LayerNorm(16)).train()
    before = copy.deepcopy(model.state_dict())
    result = dyt.probe(model, [{"input": batch["x"]} for batch in batches()])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(m.training and not m._forward_pre_hooks for m in model.modules())
    assert [curve.name for curve in result] == ["2"]
    assert "BatchNorm" in result.skipped["0"]


def test_padding_does_not_count():
    x = with_extremes(0)
    padded = torch.cat([x, torch.full((6, 5, 16), torch.nan)], dim=1)
    mask = (torch.arange(25) < 20).expand(6, 25).long()
    model = Stack(depth=1)
    assert dyt.probe(model, [{"x": padded, "attention_mask": mask}]) == dyt.probe(model, [{"x": x}])


@pytest.mark.parametrize("batch_first", [True, False])
def test_torchs_fused_encoder_is_seen_and_its_padding_is_not(batch_first):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=batch_first)
    model = nn.TransformerEncoder(layer, 1, enable_nested_tensor=batch_first).eval()
    padding = (torch.arange(7) >= 5).expand(3, 7)
    src = torch.randn(3, 7, 16) if batch_first else torch.randn(7, 3, 16)
    result = dyt.probe(model, [{"src": src, "src_key_padding_mask": padding}])
    assert [curve.tokens for curve in result] == [15, 15]


def test_a_speech_models_mask_of_samples_leaves_out_the_padded_frames():
    model, _ = build("wav2vec2")
    mask = (torch.arange(3200) < torch.tensor([[3200], [1600]])).long()
    result = dyt.probe(model, [{"input_values": torch.randn(2, 3200), "attention_mask": mask}])
    frames = sum(model(torch.randn(1, size)).logits.shape[1] for size in (3200, 1600))
    assert {curve.tokens for curve in result} == {frames}


def test_memory_is_the_same_at_ten_times_the_data():
    model, alive = Stack(width=256, depth=1), weakref.WeakSet()

    def stream(count):
        for _ in range(count):
            alive.add(x := torch.randn(1024, 256))
            assert len(alive) <= 3
            yield {"x": x}
            sizes.append(psutil.Process().memory_info().rss)

    sizes = []
    (curve,) = dyt.probe(model, stream(200))
    assert curve.tokens == 200 * 1024
    assert max(sizes) - max(sizes[:20]) < 20 * 2**20  # The batches come to 200 MiB.


def test_the_result_prints_and_serialises():
    result = dyt.probe(Stack(), batches())
    assert result["norms.1"] is result[1]
    assert str(result).splitlines()[2].split()[:2] == ["norms.1", f"{result[1].alpha:.3g}"]
    record = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert record["version"] == 1
    assert record["norms"][0]["fits"]["isru"]["error"] == result[0].fits["isru"].error


@pytest.mark.parametrize(
    ("model", "data", "error", "message"),
    [
        ("gpt2", batches(), TypeError, "torch.nn.Module"),
        (Stack(), batches()[0], TypeError, "iterable of dicts"),
        (Stack(), [torch.ones(2, 16)], TypeError, "it gave Tensor"),
        (Stack(), [], ValueError, "empty"),
        (Stack().to("meta"), batches(), ValueError, "meta device"),
        (Stack(nn.Identity), batches(), ValueError, "no LayerNorm"),
        (Stack(), [{"x": torch.full((2, 16), torch.inf)}], ValueError, "input of norms.0"),
    ],
)
def test_bad_arguments_are_named(model, data, error, message):
    with pytest.raises(error, match=message):
        dyt.probe(model, data)
