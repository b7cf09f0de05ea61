"""A model with a carried scale behaves like the original, in any type and by any way in."""

import pytest
import torch
import transformers
from carrier_models import VOCABULARY, batches, converted, error, original, outputs

import dyt

BATCH = batches("gpt2", 1, seed=1)[0]
TEXT = ["gpt2", "llama", "gemma", "bert"]


def difference(ours, theirs):
    return float((ours - theirs).norm() / theirs.norm())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("family", [*TEXT, "t5", "torch"])
def test_a_default_conversion_runs_in_16_bits(family, dtype):
    batch = batches(family, 1, seed=1)[0]
    cast = {name: x.to(dtype) if x.is_floating_point() else x for name, x in batch.items()}
    found = outputs(converted(family).to(dtype), cast)
    limit = error(converted(family), family) + (0.005 if dtype == torch.float16 else 0.04)
    assert difference(found, outputs(original(family), batch)) < limit


@pytest.mark.parametrize("made_for", [torch.bfloat16, torch.float16, torch.float32])
def test_a_type_that_it_is_tuned_for_rules_no_other_out(made_for):
    model = converted("gpt2", made_for)
    assert error(model, "gpt2") < 0.05
    with torch.autocast("cpu", torch.bfloat16):
        assert error(model, "gpt2") < 0.08
    assert error(model.bfloat16(), "gpt2") < 0.08


def test_weights_that_were_stored_in_16_bits_work(tmp_path):
    model = converted("llama")
    rounded = {name: x.bfloat16() for name, x in model.state_dict().items()}
    model.save_pretrained(tmp_path, state_dict=dict(rounded))
    model.load_state_dict(rounded)
    assert max(error(model, "llama"), error(dyt.from_pretrained(tmp_path), "llama")) < 0.05


@pytest.mark.parametrize("family", TEXT)
def test_embeddings_may_be_given_in_place_of_ids(family):
    model, before = converted(family).base_model, original(family).base_model
    # The lookup runs first, as for a soft prompt, and must not be taken for this input's.
    embedded = model.get_input_embeddings()(BATCH["input_ids"]).detach()
    batch = {"inputs_embeds": embedded * torch.linspace(0.75, 1.35, 24)[:, None]}
    assert difference(outputs(model, batch), outputs(before, batch)) < 0.08


def add_a_token(model):
    model.resize_token_embeddings(VOCABULARY + 1, mean_resizing=False)
    write_a_row(model, VOCABULARY)


def write_a_row(model, row=5):
    table = model.get_input_embeddings().weight.data
    table[row] = table[:3].sum(dim=0)


def replace_the_table(model):
    table = 1.3 * model.get_input_embeddings().weight.detach()
    model.set_input_embeddings(torch.nn.Embedding.from_pretrained(table))


@pytest.mark.parametrize("edit", [add_a_token, write_a_row, replace_the_table])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_an_edited_table_acts_as_in_the_original(family, edit):
    model, before, ids = converted(family), original(family), BATCH["input_ids"].clone()
    edit(model), edit(before)
    ids[:, ::3] = VOCABULARY if edit is add_a_token else 5
    ours, theirs = (outputs(each.base_model, {"input_ids": ids}) for each in (model, before))
    assert difference(ours, theirs) < 0.1


@pytest.mark.parametrize("is_new", [False, True])
def test_a_row_too_small_for_any_offset_raises_where_it_is_used(is_new):
    model, row = converted("llama"), VOCABULARY if is_new else 0
    model.resize_token_embeddings(VOCABULARY + is_new, mean_resizing=False)
    table = model.get_input_embeddings().weight.data
    table[row] = table.mean(dim=0)
    assert outputs(model, BATCH).isfinite().all()
    with pytest.raises(RuntimeError, match="far smaller"):
        model(torch.tensor([[3, row]]))


def test_token_types_work_though_the_fit_saw_none():
    batch = BATCH | {"token_type_ids": torch.ones_like(BATCH["input_ids"])}
    assert error(converted("gpt2"), "gpt2", batch) < 0.08


def test_batches_may_hold_token_types_that_the_model_ignores():
    data = [batch | {"token_type_ids": 0 * batch["input_ids"]} for batch in batches("llama")]
    assert error(dyt.calibrate(original("llama"), data), "llama") < 0.05


def test_its_base_model_saves_and_loads_alone_and_takes_another_head(tmp_path):
    model = converted("llama")
    model.save_pretrained(tmp_path / "whole")
    model.base_model.save_pretrained(tmp_path / "base")
    head = transformers.LlamaForSequenceClassification
    for loaded in (
        dyt.from_pretrained(tmp_path / "base"),
        dyt.from_pretrained(tmp_path / "whole", model_class=transformers.AutoModel),
        dyt.from_pretrained(tmp_path / "whole", model_class=head).base_model,
        dyt.from_pretrained(tmp_path / "base", model_class=type(model)).base_model,
    ):
        assert type(loaded) is transformers.LlamaModel
        assert torch.equal(outputs(loaded, BATCH), outputs(model.base_model, BATCH))


def test_an_encoder_loads_without_its_decoder(tmp_path):
    (model := converted("t5")).save_pretrained(tmp_path)
    encoder = dyt.from_pretrained(tmp_path, model_class=transformers.T5EncoderModel)
    assert torch.equal(outputs(encoder, BATCH), outputs(model.encoder, BATCH))


def test_with_its_norms_back_it_saves_and_loads(tmp_path):
    (model := dyt.restore_norms(converted("llama"))).save_pretrained(tmp_path)
    assert torch.equal(outputs(dyt.from_pretrained(tmp_path), BATCH), outputs(model, BATCH))
    with pytest.raises(ValueError, match=r"dyt\.from_pretrained") as raised:
        transformers.LlamaForCausalLM.from_pretrained(tmp_path)
    assert "has DyT layers" not in str(raised.value)


def test_a_kept_post_norm_stays_between_two_streams(tmp_path):
    options = {"method": "carrier", "keep": "*.1.attention.output.LayerNorm"}
    dyt.calibrate(original("bert"), batches("bert"), **options).save_pretrained(tmp_path)
    model = dyt.from_pretrained(tmp_path)
    assert type(model.encoder.layer[1].attention.output.LayerNorm) is torch.nn.LayerNorm
    assert error(model, "bert") < 0.08


class Prompted(torch.nn.Module):
    """Looks its embeddings up, and changes them before the model sees them."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        embedded = 1.4 * self.model.get_input_embeddings()(ids)
        return self.model(inputs_embeds=embedded, use_cache=False).logits


class WithTypes(Prompted):
    def forward(self, ids):
        return self.model(ids, token_type_ids=ids.flip(1), use_cache=False).logits


@pytest.mark.parametrize("wrapper", [Prompted, WithTypes])
@torch.no_grad()
def test_an_exported_program_measures_what_is_not_the_plain_sum_of_its_rows(wrapper):
    model, ids = wrapper(converted("gpt2")), BATCH["input_ids"]
    assert difference(torch.export.export(model, (ids,)).module()(ids), model(ids)) < 1e-3


def test_the_stored_lookup_does_not_tell_which_rare_tokens_the_data_had():
    def lookups(secret):
        data = batches("gpt2")
        for batch in data:
            batch["input_ids"].clamp_(max=80)
        data[0]["input_ids"][:4, 3] = data[1]["input_ids"][:4, 3] = secret
        model = dyt.calibrate(original("gpt2"), data, method="carrier")
        return model.transformer.h[0].ln_1.dyt_basis.table0[81:, 2]

    change = (lookups(85) / lookups(90)).log()
    assert (change - change.median()).abs().max() < 2e-3
