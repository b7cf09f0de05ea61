"""Folding the embedding scale and `gain`."""

import copy
import types

import pytest
import torch
import transformers
from model_zoo import tiny_llama, tokens
from torch import nn

import dyt
from dyt.edits.scaled_tables import add_scales

SIZES = {"vocab_size": 128, "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}


def scalars_in(model):
    return [key for key in model.state_dict() if key.endswith((".gain", ".scale"))]


def gpt2(model_class=transformers.GPT2LMHeadModel, **options):
    return model_class(transformers.GPT2Config(**SIZES, **options))


def olmo():  # Its norms have no weight.
    return transformers.OlmoForCausalLM(transformers.OlmoConfig(**SIZES, intermediate_size=16))


def opt():  # Its table of positions is a subclass.
    config = transformers.OPTConfig(**SIZES, ffn_dim=16, tie_word_embeddings=False)
    return transformers.OPTForCausalLM(config)


@pytest.mark.parametrize(
    ("make", "left"),
    [
        (lambda: tiny_llama(num_hidden_layers=1, tie_word_embeddings=False), []),
        (olmo, []),
        (opt, []),
        (gpt2, ["transformer.wte.dyt_scale.scale"]),
        (lambda: gpt2(transformers.GPT2Model), ["wte.dyt_scale.scale"]),
    ],
)
@torch.no_grad()
def test_only_a_tied_tables_scale_is_left_in_the_checkpoint(make, left, tmp_path):
    model = dyt.convert(make()).eval()
    assert scalars_in(model) != left
    plan = dyt.plan_fold(model)
    before = copy.deepcopy(model)(tokens(), output_hidden_states=True)
    dyt.fold(model).save_pretrained(tmp_path)
    assert [f"{row.name}.scale" for row in plan.scalars if row.reason] == left
    for version in (model, dyt.from_pretrained(tmp_path)):
        after = version(tokens(), output_hidden_states=True)
        torch.testing.assert_close(
            (after[0], after.hidden_states), (before[0], before.hidden_states)
        )
        assert scalars_in(version) == left


class Offset(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) + 1


class Net(nn.Module):
    def __init__(self, table, scale=3.0, tail=lambda net, y: y):
        super().__init__()
        self.table, self.norm, self.head, self.tail = table, dyt.DyT(4), nn.Linear(4, 4), tail
        add_scales(self, {"table": scale})

    def forward(self, ids):
        return self.tail(self, self.head(self.norm(self.table(ids))))


IDS = {"ids": torch.tensor([[0, 2, 1]])}


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Net(Offset(3, 4)), "not proportional"),
        (lambda: Net(nn.Embedding(3, 4, max_norm=99.0)), "not proportional"),
        (lambda: Net(nn.Embedding(3, 4), tail=lambda net, y: y @ net.table.weight.T), "other code"),
        (lambda: Net(nn.Embedding(3, 4), scale=1e6), "overflow"),
    ],
)
def test_a_scale_stays_where_its_table_cannot_take_it(make, words):
    model = make()
    before = model(**IDS)
    assert words in dyt.plan_fold(model, IDS).scalars[0].reason
    torch.testing.assert_close(dyt.fold(model, IDS)(**IDS), before)
    assert scalars_in(model) == ["table.dyt_scale.scale"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_folded_table_gives_the_same_bits_and_a_new_one_no_scale(dtype):
    model = Net(nn.Embedding(3, 4), scale=1.7).to(dtype)
    before = model.table(IDS["ids"])
    assert torch.equal(dyt.fold(model, IDS).table(IDS["ids"]), before)
    model.table = nn.Embedding(3, 4, dtype=dtype)
    assert scalars_in(model) == []


class Rows(nn.Module):
    """A table that is no nn.Embedding."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 4))

    def forward(self, ids):
        return self.weight[ids]


def test_a_table_of_any_class_keeps_its_scale_if_the_config_ties_it():
    model = Net(Rows())
    model.config = types.SimpleNamespace(tie_word_embeddings=True)
    model.get_input_embeddings = lambda: model.table
    assert "the config ties" in dyt.plan_fold(model, IDS).scalars[0].reason
