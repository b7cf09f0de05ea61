"""Only real tokens are measured, fitted on and trained on, wherever a model puts them."""

import copy

import pytest
import torch
import transformers as t
from torch import nn
from trained_models import SIZE, Experts, batches

import dyt

TEXT = {"vocab_size": 32, "num_hidden_layers": 2, **SIZE}


def tokens(real, length=12, prefix="", left=False):
    mask = (torch.arange(length) < torch.tensor(real)[..., None]).long()
    mask = mask.flip(-1) if left else mask
    ids = torch.randint(3, 32, mask.shape, generator=torch.Generator().manual_seed(len(prefix)))
    return {prefix + "input_ids": ids, prefix + "attention_mask": mask}


def bart():
    torch.manual_seed(0)
    sides = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in sides.items()}
    return t.BartForConditionalGeneration(t.BartConfig(vocab_size=32, d_model=16, **sizes)).eval()


def counts(model, data, part=""):
    return {curve.tokens for curve in dyt.probe(model, data) if part in curve.name}


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: t.RobertaModel(t.RobertaConfig(**TEXT)),
        lambda: t.LongformerModel(t.LongformerConfig(**TEXT, attention_window=8)),
        lambda: t.XLMModel(t.XLMConfig(vocab_size=32, emb_dim=16, n_layers=2, n_heads=2)),
        lambda: t.XLNetModel(
            t.XLNetConfig(vocab_size=32, d_model=16, n_layer=2, n_head=2, d_inner=16)
        ),
    ],
    ids=["plain", "pads again", "zeroes its padding", "sequence first inside"],
)
def test_a_text_models_norms_see_the_real_tokens(make, left):
    torch.manual_seed(0)
    data = [tokens([8, 3, 5], 8, left=left), tokens([2, 12, 7, 4], left=left)]
    assert counts(make(), data) == {16 + 25}


def test_a_norm_for_each_head_sees_the_real_tokens():
    model = t.Gemma3TextModel(t.Gemma3TextConfig(**TEXT, num_key_value_heads=2, head_dim=8))
    assert counts(model, [tokens([1, 2], 2), tokens([3, 12, 5])], "q_norm") == {2 * 23}


def test_each_choice_has_a_mask_of_its_own():
    model = t.BertForMultipleChoice(t.BertConfig(**TEXT))
    assert counts(model, [tokens([[3, 4], [12, 1], [5, 5]])]) == {30}


def test_a_decoder_follows_its_own_mask_though_the_first_batch_cannot_show_which():
    data = [
        tokens([5, 9]) | tokens([5, 9], prefix="decoder_"),
        tokens([10, 10]) | tokens([3, 2], prefix="decoder_"),
    ]
    assert (counts(bart(), data, ".encoder."), counts(bart(), data, ".decoder.")) == ({34}, {19})


def test_a_decoder_without_a_mask_has_no_padding():
    batch = tokens([5, 9, 2]) | {"decoder_input_ids": tokens([1, 1, 1])["input_ids"]}
    assert counts(bart(), [batch], ".decoder.") == {36}


@pytest.mark.parametrize("batch_first", [False, True])
def test_as_many_examples_as_positions(batch_first):
    layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=batch_first, norm_first=True)
    x, padding = torch.randn(8, 8, 16), (torch.arange(8) >= 4).expand(8, 8)
    x[padding] *= 50
    batch = {"src": x if batch_first else x.transpose(0, 1), "src_key_padding_mask": padding}
    assert dyt.probe(layer, [batch])[0].std == pytest.approx(x[~padding].std().item(), rel=0.01)


def translation(source, target, batch_first):
    """With no mask for the memory, so that the source's padding leaks into the decoder."""
    torch.manual_seed(0)
    model = nn.Transformer(16, 2, 2, 2, 16, batch_first=batch_first).eval()
    batch = {}
    for name, real in (("src", source), ("tgt", target)):
        x = torch.randn(len(source), 8, 16)
        batch[name] = x if batch_first else x.transpose(0, 1)
        if real:
            batch[f"{name}_key_padding_mask"] = tokens(real, 8)["attention_mask"] == 0
    return model, batch


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("target", [None, [8, 8, 8, 8], [8, 3, 5, 6]])
@pytest.mark.parametrize("source", [[2, 2, 3, 1], [1, 7, 7, 7]])
def test_a_source_and_a_target_of_one_length_keep_their_own_masks(source, target, batch_first):
    model, batch = translation(source, target, batch_first)
    assert counts(model, [batch], "encoder.") == {sum(source)}
    assert counts(model, [batch], "decoder.") == {sum(target or [32])}


def test_a_target_by_another_name_does_not_get_the_sources_mask():
    class Renamed(nn.Transformer):
        def forward(self, src, answer, src_key_padding_mask):
            return super().forward(src, answer, src_key_padding_mask=src_key_padding_mask)

    model, batch = translation([2, 2, 3, 1], None, batch_first=True)
    model.__class__, batch["answer"] = Renamed, batch.pop("tgt")
    assert counts(model, [batch], "decoder.") == {32}


def test_a_decoder_is_fitted_as_it_is_alone_on_the_encoders_output():
    model, batch = translation([2, 2, 3, 1], None, batch_first=True)
    memory = model.encoder(batch["src"], src_key_padding_mask=batch["src_key_padding_mask"])
    inputs = {"tgt": batch["tgt"], "memory": memory.detach()}
    alone = dyt.calibrate(copy.deepcopy(model.decoder), [inputs], method="curve")
    model.encoder.use_nested_tensor = False  # which would zero the memory's padding
    dyt.calibrate(model, [batch], method="curve", keep="encoder")
    torch.testing.assert_close(model.decoder.state_dict(), alone.state_dict(), rtol=1e-3, atol=1e-3)


def test_an_expert_sees_the_real_tokens_that_were_sent_to_it():
    mask = tokens([3, 12, 7, 1])["attention_mask"]
    data = [batch | {"attention_mask": mask} for batch in batches(3)]
    signs = torch.cat([batch["x"][mask.bool()][:, 0] > 0 for batch in data])
    result = dyt.probe(Experts(), data)
    assert [result[f"experts.{i}"].tokens for i in (0, 1)] == signs.long().bincount().tolist()


def test_tokens_that_a_model_appends_and_attends_to_are_real():
    class Appending(nn.TransformerEncoderLayer):
        def forward(self, src, src_key_padding_mask):
            src = torch.cat([src, torch.eye(3, 16).expand(len(src), 3, 16)], dim=1)
            padding = nn.functional.pad(src_key_padding_mask, (0, 3))
            return super().forward(src, src_key_padding_mask=padding)

    model = Appending(16, 2, 16, batch_first=True, norm_first=True)
    padding = tokens([3, 12, 7, 1])["attention_mask"] == 0
    assert counts(model, [{"src": batches(1)[0]["x"], "src_key_padding_mask": padding}]) == {35}


def test_more_batches_cost_one_pass_each():
    model, calls = t.BertModel(t.BertConfig(**TEXT)), []
    model.register_forward_hook(lambda *_: calls.append(1))
    dyt.probe(model, [tokens([length, 2, 3], length) for length in range(4, 24)])
    assert len(calls) == 20 + 3  # One finds the norms, and two the padding.


def test_what_is_under_a_decoders_padding_moves_neither_the_fit_nor_distillation():
    results = []
    for filler in (3, 30):
        batch = tokens([10, 12, 9]) | tokens([3, 6, 4], prefix="decoder_")
        batch["decoder_input_ids"][batch["decoder_attention_mask"] == 0] = filler
        student = dyt.calibrate(bart(), [batch])
        fitted = copy.deepcopy(student.state_dict())
        results.append([fitted, dyt.distill(student, bart(), [batch], steps=2).state_dict()])
    torch.testing.assert_close(*results)
