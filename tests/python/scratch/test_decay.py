import pytest
import torch
import transformers
from model_zoo import tokens
from model_zoo_signal import SIGNAL_MODELS
from model_zoo_text import TEXT_MODELS
from torch import nn

import dyt


def test_param_groups_decay_only_the_matrices_and_hold_each_trainable_parameter_once():
    model = dyt.convert(TEXT_MODELS["gpt2"].build())
    model.transformer.wpe.weight.requires_grad_(False)
    decayed, spared = dyt.param_groups(model, 0.1)
    assert (decayed["weight_decay"], spared["weight_decay"]) == (0.1, 0)
    names = {parameter: name for name, parameter in model.named_parameters()}
    owners = {
        names[parameter].split(".", 1)[1].split(".", 2)[-1] for parameter in decayed["params"]
    }
    matrices = {"attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"}
    assert owners == {"weight", *(f"{matrix}.weight" for matrix in matrices)}
    grouped = sorted(names[parameter] for parameter in decayed["params"] + spared["params"])
    assert grouped == sorted(set(names.values()) - {"transformer.wpe.weight"})


def test_param_groups_spare_a_dyt_of_several_axes_and_what_timm_names():
    vit = SIGNAL_MODELS["timm-vit"].build()
    model = nn.ModuleList([dyt.DyT((3, 5)), vit])
    _, spared = dyt.param_groups(model, 0.1)
    assert {model[0].weight, model[0].bias, vit.pos_embed} <= set(spared["params"])


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="weight_decay must be"):
        dyt.param_groups(dyt.DyT(4), -1)
    with pytest.raises(TypeError, match="model must be"):
        dyt.param_groups(dyt.DyT(4).parameters(), 0.1)
    with pytest.raises(TypeError, match="trainer must be"):
        dyt.exempt_from_decay(dyt.DyT(4))


class OwnRule(transformers.Trainer):
    def get_decay_parameter_names(self, model):
        return [name for name, _ in model.named_parameters()]


@pytest.mark.parametrize(
    ("kind", "is_called"), [(transformers.Trainer, False), (OwnRule, False), (OwnRule, True)]
)
def test_a_trainer_decays_dyt_only_by_a_rule_of_the_users(kind, is_called, tmp_path):
    is_exempt = is_called or kind is not OwnRule
    model = dyt.convert(TEXT_MODELS["gpt2"].build())
    rate, decay, steps = 1e-4, 1000.0, 3  # each step decays by a tenth, and learns next to nothing
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=steps,
        learning_rate=rate,
        lr_scheduler_type="constant",
        weight_decay=decay,
        use_cpu=True,
        report_to=[],
    )
    data = [{"input_ids": row, "labels": row} for row in tokens()]
    trainer = kind(model, arguments, train_dataset=data)
    if is_called:
        dyt.exempt_from_decay(trainer)
    matrix = model.transformer.h[0].mlp.c_fc.weight
    before = matrix.norm().item()
    alpha, weight = (p.mean().item() for p in list(model.transformer.ln_f.parameters())[:2])
    trainer.train()

    final = model.transformer.ln_f
    left = 1 if is_exempt else 0.9**steps
    assert final.alpha.item() == pytest.approx(alpha * left, rel=0.01)
    assert final.weight.mean().item() == pytest.approx(weight * left, rel=0.01)
    assert matrix.norm().item() == pytest.approx(before * 0.9**steps, rel=0.01)
    findings = dyt.check(model, {"input_ids": tokens()}, trainer.optimizer)
    assert [finding.kind for finding in findings] == ([] if is_exempt else ["decayed"])
    restored = dyt.from_pretrained(tmp_path / f"checkpoint-{steps}")
    assert torch.equal(restored.transformer.ln_f.alpha, final.alpha)
    with pytest.raises(ValueError, match="already has an optimizer"):
        dyt.exempt_from_decay(trainer)
