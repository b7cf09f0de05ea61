"""A converted folder in the loaders of other libraries."""

import copy
import json
import sys

import huggingface_hub.constants
import peft
import pytest
import safetensors.torch
import torch
import transformers as t
from model_zoo import DECODER, first_tensor, noise, tiny_llama, tokens
from model_zoo_signal import SIGNAL_MODELS
from model_zoo_text import T5_SIZES, TEXT_MODELS
from torch import nn
from trained_models import build

import dyt

IDS = tokens()
TRUST = {"trust_remote_code": True}
ADVICE = r"dyt\.from_pretrained"


@pytest.fixture(autouse=True, scope="module")
def _own_cache_of_code(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        cache = str(tmp_path_factory.mktemp("modules"))
        patch.setattr(t.dynamic_module_utils, "HF_MODULES_CACHE", cache)
        patch.syspath_prepend(cache)
        patch.delitem(sys.modules, "transformers_modules", raising=False)
        yield


@torch.no_grad()
def as_if_trained(model):
    for parameter in model.parameters():
        parameter += 0.05 * torch.rand_like(parameter)
    return model.eval()


@pytest.fixture
def saved(tmp_path):
    model = as_if_trained(dyt.convert(tiny_llama(eos_token_id=None)))
    for part in (model, build("llama")[1]):
        part.save_pretrained(tmp_path / "model")
    return model, tmp_path / "model"


def assert_same(loaded, model, **inputs):
    outputs = (first_tensor(m.eval()(**inputs or {"input_ids": IDS})) for m in (loaded, model))
    torch.testing.assert_close(*outputs)


def edit(file, change):
    file.write_text(json.dumps(change(json.loads(file.read_text()))))


def test_auto_classes_pipeline_and_device_map_load_it(saved):
    model, folder = saved
    assert_same(t.AutoModelForCausalLM.from_pretrained(folder, **TRUST), model)
    assert_same(t.AutoModel.from_pretrained(folder, **TRUST), model.model)
    assert_same(t.pipeline("text-generation", str(folder), device="cpu", **TRUST).model, model)
    places = {"model.embed_tokens": "cpu", "model.layers": "disk", "model.norm": "disk"}
    places |= {"model.rotary_emb": "cpu", "lm_head": "cpu"}
    options = {"device_map": places, "offload_folder": folder / "offloaded", **TRUST}
    assert_same(t.AutoModelForCausalLM.from_pretrained(folder, **options), model)
    assert len((folder / "modeling_dyt.py").read_text().splitlines()) < 10


def test_no_other_config_makes_it_load_with_norms(saved):
    with pytest.raises(ValueError, match=ADVICE):
        t.LlamaForCausalLM.from_pretrained(saved[1], config=t.LlamaConfig(**DECODER))


def test_the_arguments_of_the_librarys_loader_work(saved):
    model, folder = saved
    assert_same(dyt.from_pretrained(folder, config=t.AutoConfig.from_pretrained(folder)), model)
    assert_same(dyt.from_pretrained(folder, model_class=t.AutoModel), model.model)
    options = {"model_class": t.AutoModelForSequenceClassification, "num_labels": 5}
    classifier, report = dyt.from_pretrained(folder, output_loading_info=True, **options)
    assert (classifier(IDS).logits.shape, set(report["missing_keys"])) == ((2, 5), {"score.weight"})


@pytest.mark.parametrize("trusts", [False, True])
def test_a_model_that_is_built_from_its_config_saves_what_it_is(saved, tmp_path, trusts):
    config = t.AutoConfig.from_pretrained(saved[1])
    model = t.AutoModelForCausalLM.from_config(config, trust_remote_code=trusts)
    assert isinstance(model.model.norm, dyt.DyT) == trusts
    model.save_pretrained(tmp_path / "new")
    assert_same(t.AutoModelForCausalLM.from_pretrained(tmp_path / "new", **TRUST), model)


def test_a_cached_name_loads_offline(saved, tmp_path, monkeypatch):
    model, folder = saved
    repository = tmp_path / "cache/models--nobody--model"
    for part in ("refs", "snapshots"):
        (repository / part).mkdir(parents=True)
    (repository / "refs/main").write_text("a" * 40)
    folder.rename(repository / "snapshots" / ("a" * 40))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_same(dyt.from_pretrained("nobody/model", cache_dir=tmp_path / "cache"), model)


def test_a_trainer_resumes_to_the_same_weights(tmp_path):
    def trained(**options):
        arguments = t.TrainingArguments(
            tmp_path, max_steps=2, save_steps=1, learning_rate=0.01, use_cpu=True
        )
        data = [{"input_ids": IDS[0], "labels": IDS[0]}]
        trainer = t.Trainer(dyt.convert(tiny_llama()), arguments, train_dataset=data)
        trainer.train(**options)
        return trainer.model

    whole = trained()
    assert_same(trained(resume_from_checkpoint=str(tmp_path / "checkpoint-1")), whole)
    assert_same(dyt.from_pretrained(tmp_path / "checkpoint-2"), whole)


def test_sentence_transformers_loads_and_saves_it(tmp_path):
    from sentence_transformers import SentenceTransformer

    model, words = build("bert")
    for part in (as_if_trained(dyt.convert(model)), words):
        part.save_pretrained(tmp_path / "first")
    SentenceTransformer(str(tmp_path / "first"), **TRUST).save(str(tmp_path / "second"))
    loaded = SentenceTransformer(str(tmp_path / "second"), device="cpu", **TRUST)
    wanted = model(**words("the dog runs", return_tensors="pt"))[0].mean(dim=1)[0]
    torch.testing.assert_close(loaded.encode("the dog runs", convert_to_tensor=True), wanted)


def with_lora(model, **options):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, **options)
    return peft.get_peft_model(model, config).eval()


@pytest.mark.parametrize("task", ["CAUSAL_LM", None])
def test_an_adapter_loads_onto_its_converted_folder(saved, tmp_path, task):
    tuned = with_lora(dyt.from_pretrained(saved[1]), task_type=task)
    tuned.save_pretrained(tmp_path / "adapter")
    loader = peft.AutoPeftModelForCausalLM if task else peft.AutoPeftModel
    assert_same(loader.from_pretrained(tmp_path / "adapter", **TRUST), tuned)
    assert_same(dyt.from_pretrained(tmp_path / "adapter"), tuned)


def test_an_adapter_never_lands_on_the_originals_norms(tmp_path):
    tiny_llama().save_pretrained(tmp_path / "original")
    model = t.AutoModelForCausalLM.from_pretrained(tmp_path / "original")
    dyt.calibrate(model, [{"input_ids": IDS}], method="curve")
    with_lora(model, task_type="CAUSAL_LM").save_pretrained(tmp_path / "adapter")
    for load in (peft.AutoPeftModelForCausalLM.from_pretrained, dyt.from_pretrained):
        with pytest.raises((OSError, ValueError), match="converted in memory"):
            load(tmp_path / "adapter")


def test_a_model_that_was_calibrated_under_an_adapter_loads_after_the_merge(tmp_path):
    tuned = with_lora(tiny_llama(), modules_to_save=["input_layernorm"])
    merged = dyt.calibrate(tuned, [{"input_ids": IDS}]).merge_and_unload()
    merged.save_pretrained(tmp_path)
    assert_same(dyt.from_pretrained(tmp_path), merged)


def test_a_folder_with_weights_and_an_adapter_needs_no_other_base(saved, tmp_path):
    model, folder = saved
    tiny_llama().save_pretrained(tmp_path / "norms")
    (tuned := with_lora(model)).save_pretrained(folder)
    file = folder / "adapter_config.json"
    named = {"base_model_name_or_path": str(tmp_path / "norms")}
    file.write_text(json.dumps(json.loads(file.read_text()) | named))
    assert_same(dyt.from_pretrained(folder), tuned)


def test_missing_alphas_are_an_error_also_beside_an_adapter(saved):
    model, folder = saved
    weights = {key: x for key, x in model.state_dict().items() if not key.endswith("alpha")}
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    with_lora(model).save_pretrained(folder)
    with pytest.raises(ValueError, match=r"lack.*alpha"):
        dyt.from_pretrained(folder)


@pytest.mark.parametrize("squash", ["tanh", "erf", "hardtanh"])
def test_a_layer_that_was_swapped_by_hand_loads_by_its_record_or_a_named_squash(tmp_path, squash):
    model = tiny_llama()
    model.model.norm = dyt.DyT(32, squash=squash)
    as_if_trained(model).save_pretrained(tmp_path)
    assert_same(dyt.from_pretrained(tmp_path), model)
    with pytest.raises(ValueError, match=f"squash is 'isru', but the record .* has {squash}"):
        dyt.from_pretrained(tmp_path, squash="isru")
    edit(tmp_path / "config.json", lambda c: {k: v for k, v in c.items() if k != "dyt"})
    with pytest.raises(ValueError, match=r"no record.*Pass squash="):
        dyt.from_pretrained(tmp_path)
    assert_same(dyt.from_pretrained(tmp_path, squash=squash), model)
    assert_same(t.AutoModelForCausalLM.from_pretrained(tmp_path, squash=squash, **TRUST), model)


def test_the_record_has_the_files_names_which_outlast_a_renaming_of_modules(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
    model = as_if_trained(dyt.convert(t.ViTModel(t.ViTConfig(**sizes, intermediate_size=16))))
    model.save_pretrained(tmp_path)
    layers = json.loads((tmp_path / "config.json").read_text())["dyt"]["layers"]
    keys = safetensors.torch.load_file(tmp_path / "model.safetensors").keys()
    assert {f"{layer['names'][0]}.alpha" for layer in layers} == {k for k in keys if "alpha" in k}
    assert "encoder.layer.0.layernorm_before.alpha" in keys
    # Version 1 has the module paths of transformers 5.0, which were the file's names.
    edit(tmp_path / "config.json", lambda c: c | {"dyt": c["dyt"] | {"version": 1}})
    assert_same(dyt.from_pretrained(tmp_path), model, pixel_values=noise(1, 3, 32, 32))


def test_one_tower_loads_exactly(tmp_path):
    specimen = SIGNAL_MODELS["clip"]
    model = as_if_trained(dyt.convert(specimen.build(), specimen.example))
    model.save_pretrained(tmp_path)
    assert_same(dyt.from_pretrained(tmp_path, model_class=t.CLIPTextModel), model.text_model)


def test_t5_calibrates_whole_in_float16_and_runs_after_loading_so(tmp_path):
    inputs = TEXT_MODELS["t5"].inputs
    t.T5ForConditionalGeneration(t.T5Config(**T5_SIZES)).save_pretrained(tmp_path)
    model = t.T5ForConditionalGeneration.from_pretrained(tmp_path, dtype=torch.float16)
    dyt.calibrate(model, [inputs], method="curve").save_pretrained(tmp_path)
    assert sum(isinstance(module, dyt.DyT) for module in model.modules()) == 12
    assert_same(dyt.from_pretrained(tmp_path, dtype=torch.float16), model, **inputs)


def test_a_folder_of_timm_loads(tmp_path):
    import timm

    model = as_if_trained(dyt.convert(timm.create_model("test_vit")))
    timm.models._hub.save_for_hf(model, tmp_path, safe_serialization=True)
    assert_same(dyt.from_pretrained(tmp_path), model, x=noise(1, 3, 160, 160))
    edit(tmp_path / "config.json", lambda c: {k: v for k, v in c.items() if k != "dyt"})
    with pytest.raises(ValueError, match="Pass squash="):
        dyt.from_pretrained(tmp_path)
    assert_same(dyt.from_pretrained(tmp_path, squash="tanh"), model, x=noise(1, 3, 160, 160))


def test_diffusers_takes_a_variant_and_keeps_its_float32_modules(tmp_path, monkeypatch):
    specimen = SIGNAL_MODELS["dit"]
    model = dyt.convert(specimen.build(), specimen.example)
    model.save_pretrained(tmp_path, variant="ema")
    monkeypatch.setattr(type(model), "_keep_in_fp32_modules", ["proj_out_2"])
    loaded = dyt.from_pretrained(tmp_path, variant="ema", dtype=torch.bfloat16)
    dtypes = loaded.proj_out_1.weight.dtype, loaded.proj_out_2.weight.dtype
    assert dtypes == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize("method", ["curve", "carrier"])
def test_a_calibrated_state_dict_loads_into_a_newly_converted_model(method):
    def encoder():
        block = nn.TransformerEncoderLayer(32, 2, 32, batch_first=True, norm_first=True, bias=False)
        last = nn.LayerNorm(32, bias=False)
        return nn.TransformerEncoder(block, 2, last, enable_nested_tensor=False).eval()

    batch = {"src": noise(32, 16, 32)}
    calibrated, fresh = dyt.calibrate(encoder(), [batch], method=method), dyt.convert(encoder())
    fresh.load_state_dict(copy.deepcopy(calibrated.state_dict()))
    assert_same(fresh, calibrated, **batch)


def test_a_state_dict_of_another_squash_is_refused():
    with pytest.raises(RuntimeError, match="saved for squash='tanh'"):
        dyt.DyT(4, squash="hardtanh").load_state_dict(dyt.DyT(4).state_dict())
