"""A scale that waits for its table's first values, and one that a state dict lacks."""

import pytest
import torch
import transformers
from model_zoo import tiny_llama, tokens
from plain_models import PlainModel

import dyt
from dyt.edits.record import Record
from dyt.edits.scaled_tables import add_scales
from dyt.hub.restoration import Restoration
from dyt.hub.updating import update_records

IDS = tokens() % 12


def from_meta(std):
    with torch.device("meta"):
        model = PlainModel()
    add_scales(model, {"tokens": None, "positions": None})
    model.to_empty(device="cpu")
    for module in model.modules():
        getattr(module, "reset_parameters", lambda: None)()
    model.initialise(std)
    torch.nn.init.normal_(model.positions.weight, std=0.3)
    return model


def scales(model):
    return [table.dyt_scale.scale.item() for table in (model.tokens, model.positions)]


def inverse_rms(table):
    return table.weight.square().mean().rsqrt().item()


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_first_pass_starts_both_scales_by_the_token_table_and_later_ones_do_not(is_compiled):
    model = from_meta(0.05)
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if is_compiled else model
    first, start = run(IDS), inverse_rms(model.tokens)
    first.sum().backward()
    assert scales(model) == pytest.approx([start, start])
    assert model.tokens.dyt_scale.scale.grad.any()
    torch.testing.assert_close(model(IDS), first)
    model.initialise(0.2)
    run(IDS)
    assert scales(model) == pytest.approx([start, start])


def test_a_table_of_rms_1_starts_at_1():
    model = from_meta(1.0)
    model(IDS)
    assert scales(model) == [1, 1]


def test_a_checkpoint_wins_also_when_it_is_written_in_place():
    loaded, written = from_meta(0.05), from_meta(0.05)
    for key, values in written.state_dict().items():
        if "dyt_scale" in key:
            values.fill_(7)
    loaded.load_state_dict(written.state_dict())
    assert torch.equal(loaded(IDS), written(IDS))
    assert scales(loaded) == scales(written) == [7, 7]


def test_a_model_that_is_saved_before_its_first_pass_still_gets_a_start(tmp_path):
    other = PlainModel()
    add_scales(other, {"tokens": 20.0, "positions": 20.0})
    other.load_state_dict(from_meta(0.05).state_dict())
    assert scales(other) == [20, 20]

    model = dyt.convert(tiny_llama(), recipe="vision").eval()
    add_scales(model, {"model.embed_tokens": None})
    update_records(model)
    model.save_pretrained(tmp_path)
    table = dyt.from_pretrained(tmp_path).model.embed_tokens
    assert table.dyt_scale.scale.item() == pytest.approx(inverse_rms(table))


@pytest.mark.parametrize("prefix", ["", "0."])
def test_only_a_whole_state_dict_without_scales_means_scales_of_1(prefix):
    model = dyt.convert(PlainModel(), {"input_ids": IDS})
    outer, starts = torch.nn.Sequential(model) if prefix else model, scales(model)
    state = {key: value for key, value in outer.state_dict().items() if "dyt_scale" not in key}
    for part in "tokens", "alpha":
        outer.load_state_dict({key: state[key] for key in state if part in key}, strict=False)
        assert scales(model) == starts != [1, 1]
    outer.load_state_dict(state)
    assert scales(model) == [1, 1]


def test_a_stored_embedding_scale_loads_into_a_model_that_has_none():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config, ids = transformers.Qwen3Config(vocab_size=32, **sizes, **heads), torch.arange(12)[None]
    only = {"include": "query_key", "exclude": ["attention", "feed_forward", "final"]}
    stored, fresh = (dyt.convert(transformers.Qwen3Model(config), ids, **only) for _ in range(2))
    state = stored.state_dict() | {"embed_tokens.dyt_scale.scale": torch.tensor([3.0])}
    fresh.load_state_dict(state)
    stored.embed_tokens.weight.data *= 3
    torch.testing.assert_close(fresh(ids)[0], stored(ids)[0])


def test_a_pending_scale_of_positions_follows_the_table_though_that_has_its_own():
    model = PlainModel()
    model.initialise(0.05)
    model.offsets = torch.nn.Parameter(torch.ones(4))
    pending = {"reader": "", "parameter": "offsets", "start": 0.0}
    record = Record({"embedding_scales": {"tokens": 7.0}, "parameter_scales": [pending]})
    Restoration(model, record).finish()
    assert model.dyt_scale_offsets.scale.item() == pytest.approx(inverse_rms(model.tokens))
