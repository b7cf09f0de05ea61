"""What can be done with a model whose streams carry a scale, and what raises an error."""

import io

import peft
import pytest
import timm
import torch
from carrier_models import VOCABULARY, batches, converted, error, original, outputs

import dyt
import dyt.onnx

BATCH = batches("gpt2", 1, seed=1)[0]
ADVICE = "dyt.restore_norms"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    def saved(family):
        folder = tmp_path_factory.getbasetemp() / f"carrier-{family}"
        if not folder.exists():
            converted(family).save_pretrained(folder)
        return folder

    return saved


@pytest.fixture(params=["converted", "loaded"])
def model(request, folders):
    return (
        converted("gpt2") if request.param == "converted" else dyt.from_pretrained(folders("gpt2"))
    )


def lora(model):
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma", "t5", "dinov2", "whisper", "bert"])
def test_a_saved_model_loads_whole_and_gets_its_norms_back(family, folders):
    model, batch = dyt.from_pretrained(folders(family)), batches(family, 1)[0]
    assert torch.equal(outputs(model, batch), outputs(converted(family), batch))
    dyt.restore_norms(model)
    assert list(map(type, model.modules())) == list(map(type, original(family).modules()))
    assert error(model, family) < {"gpt2": 1e-4, "dinov2": 0.03, "whisper": 0.03}.get(family, 0.25)


def test_a_pickle_keeps_the_function_and_the_guard():
    torch.save(converted("vit"), file := io.BytesIO())
    model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert error(model, "vit") == error(converted("vit"), "vit")
    with pytest.raises(RuntimeError, match=ADVICE):
        model.train()(**batches("vit", 1)[0])


@pytest.mark.parametrize(
    ("use", "advice"),
    [
        (lambda model: model.train()(**BATCH), ADVICE),
        (lambda model: model(**BATCH).logits.sum().backward(), ADVICE),
        (lambda model: model(**BATCH, output_hidden_states=True), "between its blocks"),
        (lambda model: model.forward(**BATCH, output_hidden_states=True), "between its blocks"),
        (lambda model: model.base_model(**BATCH, output_hidden_states=True), "between its blocks"),
        (lora, ADVICE),
    ],
)
def test_a_use_that_would_ruin_it_raises_and_changes_nothing(model, use, advice):
    before = outputs(model, BATCH)
    with pytest.raises(RuntimeError, match=advice):
        use(model)
    assert torch.equal(outputs(model.eval(), BATCH), before)


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: setattr(model.config, "n_layer", 1),
        lambda model: model.transformer.h.pop(0),
        lambda model: model.transformer.h.append(model.transformer.h[0]),
    ],
)
def test_an_edit_by_hand_raises_at_the_next_forward_pass(model, edit):
    edit(model)
    with pytest.raises(RuntimeError, match=ADVICE):
        model(**BATCH)


def test_tie_weights_leaves_the_output_layer_alone(model):
    before = outputs(model, BATCH)
    model.tie_weights()
    assert torch.equal(outputs(model, BATCH), before)


def test_a_model_in_16_bits_is_converted_as_it_is():
    model = dyt.calibrate(original("gpt2").bfloat16(), batches("gpt2", 2), method="carrier")
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    assert error(model, "gpt2") < 0.1


def test_timms_states_between_blocks_raise():
    shape = {"img_size": 16, "patch_size": 4, "embed_dim": 32, "depth": 2, "num_heads": 2}
    model, x = timm.models.VisionTransformer(**shape).eval(), torch.randn(16, 3, 16, 16)
    dyt.calibrate(model, [{"x": x}, {"x": -x}], method="carrier")
    for method in (model.forward_intermediates, model.get_intermediate_layers):
        with pytest.raises(RuntimeError, match="between its blocks"):
            method(x)
    assert len(dyt.restore_norms(model).get_intermediate_layers(x, 2)) == 2


def test_loading_with_fewer_blocks_raises(folders):
    with pytest.raises(ValueError, match="only with its own blocks"):
        dyt.from_pretrained(folders("gpt2"), n_layer=1)


def test_with_its_norms_back_it_can_be_edited_trained_and_converted_again(model):
    dyt.restore_norms(model).resize_token_embeddings(VOCABULARY + 1, mean_resizing=False)
    adapted = lora(model).train()
    adapted(**BATCH, labels=BATCH["input_ids"]).loss.backward()
    model = adapted.merge_and_unload().eval()
    before = outputs(model, BATCH)
    dyt.calibrate(model, batches("gpt2"), method="carrier")
    assert (outputs(model, BATCH) - before).norm() < 0.05 * before.norm()


def test_restoring_a_model_with_no_carried_scale_raises():
    with pytest.raises(ValueError, match="has no carried scale"):
        dyt.restore_norms(original("gpt2"))


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_distillation_brings_it_closer_and_leaves_it_guarded(family):
    model, teacher = converted(family), original(family)
    for name, weight in model.named_parameters():  # Now the scale that is carried is a poor one.
        if name.endswith(("0.mlp.c_proj.weight", "0.mlp.down_proj.weight")):
            matrix = weight.data.T if family == "gpt2" else weight.data
            matrix[:, :-16] += 2 * matrix[:, :-16].mean(dim=0).abs().median()
    before = error(model, family)
    dyt.distill(model, teacher, batches(family, 16, seed=2), steps=20)
    assert error(model, family) < before
    with pytest.raises(RuntimeError, match=ADVICE):
        model(**BATCH).logits.sum().backward()


def test_folding_leaves_its_layers_alone_and_says_why():
    model = converted("gpt2")
    with pytest.warns(UserWarning, match="its scale is carried"):
        dyt.fold(model)
    assert error(model, "gpt2") == error(converted("gpt2"), "gpt2")


@pytest.mark.parametrize("family", ["gpt2", "torch"])
def test_it_compiles_into_one_graph(family):
    model, batch = converted(family), batches(family, 1)[0]
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    torch.testing.assert_close(outputs(compiled, batch), outputs(model, batch), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("family", "keep", "dtype"),
    [
        ("gpt2", "*.0.ln_2", None),
        ("gpt2", "final", None),
        ("llama", "*.0.post_attention_layernorm", None),
        ("llama", "feed_forward", torch.bfloat16),
    ],
)
def test_a_kept_norm_stays_and_puts_a_wrong_offset_right(family, keep, dtype, tmp_path):
    options = {"method": "carrier", "keep": keep, "dtype": dtype}
    dyt.calibrate(original(family), batches(family), **options).save_pretrained(tmp_path)
    model = dyt.from_pretrained(tmp_path)
    kept = next(m for m in model.modules() if type(m).__name__.endswith(("LayerNorm", "RMSNorm")))
    assert error(model, family) < 1.2 * error(converted(family, dtype), family)

    first = next(m for m in model.modules() if isinstance(m, dyt.DyT))
    before = outputs(model, BATCH)

    def spoil(_, args):
        args[0].add_(0.3 / first.alpha)

    with kept.register_forward_pre_hook(spoil, prepend=True):
        assert (outputs(model, BATCH) - before).norm() < 0.03 * before.norm()
    dyt.restore_norms(model)
    assert error(model, family) < (1e-4 if family == "gpt2" else 0.25)
    assert not [key for key in model.state_dict() if "dyt" in key]
