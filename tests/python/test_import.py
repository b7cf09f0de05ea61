"""In new processes: importing dyt changes nothing, and each hook arrives when it is needed."""

import os
import pickle
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
import transformers as t
from model_zoo import tiny_llama
from trained_models import build

import dyt
from dyt.former_names import FORMER_NAMES

HERE = Path(__file__).parent
# Each scenario runs in a fork of one process, which has imported dyt and has not used it.
FORKS = """
import os, sys, traceback, torch, transformers as t, dyt
dyt.convert
t.LlamaForCausalLM
for line in sys.stdin:
    if not os.fork():
        os.dup2(2, 1)
        try:
            exec(eval(line))
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    print(os.wait()[1], flush=True)
"""
STATE = """
def state():
    tables = [torch.nn.modules.module, sys.modules["torch.optim.optimizer"]]
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    return {
        "finders": [*sys.meta_path, *sys.path_hooks, *sys.path],
        "environment": dict(os.environ),
        "warnings": list(warnings.filters),
        "logging": [(g, g.level, *g.handlers) for g in loggers if getattr(g, "handlers", None)],
        "hooks": [len(v) for m in tables for k, v in vars(m).items() if k.endswith("_hooks")],
        "operators": set(torch._C._dispatch_get_all_op_names()),
        "random": torch.get_rng_state().tolist(),
        "threads": (threading.active_count(), torch.get_num_threads()),
        "functions": [dict(vars(owner)) for owner in owners],
    }
"""


def run(script, **environment):
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    """Runs a script, with these names set, and says whether it ended without an error."""
    cache = {"HF_MODULES_CACHE": str(tmp_path_factory.mktemp("modules")), "OMP_NUM_THREADS": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", FORKS]
    with subprocess.Popen(command, env=os.environ | cache, cwd=HERE, **pipes) as parent:

        def succeeds(script, **paths):
            names = "".join(f"{name} = {str(path)!r}\n" for name, path in paths.items())
            print(repr(names + textwrap.dedent(script)), file=parent.stdin, flush=True)
            return parent.stdout.readline() == "0\n"

        yield succeeds


@pytest.mark.parametrize("library", [False, True])
def test_importing_changes_nothing_and_opens_no_file_of_a_cache(library, tmp_path):
    (tmp_path / "dyt").mkdir()
    owners = "from transformers import PreTrainedModel as A, PreTrainedConfig as B; owners += A, B"
    script = f"""
import logging, os, sys, threading, warnings, torch
owners = [torch.nn.Module, torch.Tensor]
{owners if library else ""}
{STATE}
before, opened = state(), []
sys.addaudithook(lambda event, args: event == "open" and opened.append(str(args[0])))
import dyt, dyt.onnx
dyt.convert
print([name for name, value in state().items() if value != before[name]])
print([name for name in opened if name.startswith(os.environ["TORCH_HOME"]) or "node.cpp" in name])
"""
    assert run(script, TORCH_HOME=str(tmp_path)) == "[]\n[]"


@pytest.mark.parametrize(
    "words", ["--help", "convert --help", "bench --help", "convert", "rank -x"]
)
def test_help_and_usage_errors_do_not_load_torch(words):
    script = f"""
import runpy, sys
sys.argv[1:] = {words.split()}
try:
    runpy.run_module("dyt", run_name="__main__")
except SystemExit as end:
    print("ended", end.code, "torch" in sys.modules)
"""
    assert run(script).endswith(f"ended {0 if '--help' in words else 2} False")


def test_a_layer_that_is_imported_by_its_module_alone_is_saved(tmp_path):
    script = f"""
import sys
sys.path.insert(0, {str(HERE)!r})
from dyt.layer import DyT
from transformers import GPT2Config, GPT2Model
model = GPT2Model(GPT2Config(n_embd=8, n_head=1, n_layer=1, vocab_size=8))
model.ln_f = DyT(8, squash="isru")
model.save_pretrained({str(tmp_path)!r})
"""
    run(script)
    assert dyt.from_pretrained(tmp_path).ln_f.squash == "isru"


@pytest.mark.parametrize(
    ("former", "name"),
    [
        ("surgery.called_norms", "blank"),
        ("surgery.carried", "KeptNorm"),
        ("surgery.carrier_guard", "Guard"),
        ("surgery.embedding_scale", "EmbeddingScale"),
        ("surgery.scaled_parameters", "Shadow"),
        ("surgery.scaled_tables", "_mend"),
        ("training.listening", "Hook"),
        ("training.monitoring", "_Hook"),
    ],
)
def test_a_module_that_an_earlier_pickle_names_still_resolves(former, name):
    found = pickle.loads(f"cdyt.{former}\n{name}\n.".encode())
    assert found.__module__ == FORMER_NAMES[f"dyt.{former}"] or name == "_Hook"


def test_no_file_name_occurs_twice_in_the_package():
    names = [file.name for file in Path(dyt.__file__).parent.rglob("[a-z]*.py")]
    assert {name for name in names if names.count(name) > 1} == set()


def test_the_layer_trains_with_an_unreadable_cache_and_without_torchs_quantisation(tmp_path):
    (tmp_path / "home").mkdir(0)
    script = """
import os, sys, torch
del torch.ao.quantization
sys.modules["torch.ao.quantization"] = None
import dyt
x = torch.zeros(1, requires_grad=True)
torch.autograd.grad(2 * x, x)
if os.geteuid() == 0:  # Root may read any folder.
    os.seteuid(65534)
print(torch.autograd.grad(dyt.DyT(1)(x), x)[0].item())
"""
    assert run(script, TORCH_HOME=str(tmp_path / "home/torch")) == "0.5"


def test_a_layer_placed_by_hand_is_saved_and_hooks_no_assignment(fresh, tmp_path):
    script = """
        from model_zoo import tiny_llama
        model = tiny_llama()
        model.model.norm = dyt.DyT(32, squash="isru")
        model.save_pretrained(out)
        assert not torch.nn.modules.module._global_module_registration_hooks
    """
    assert fresh(script, out=tmp_path)
    assert dyt.from_pretrained(tmp_path).model.norm.squash == "isru"


@pytest.mark.parametrize("first", ["", "dyt.DyT(1)"], ids=["before", "after"])
def test_timm_may_be_imported_before_or_after_the_first_layer(fresh, tmp_path, first):
    script = f"""
        {first}
        from timm.models import create_model, save_for_hf
        model = create_model("test_vit")
        model.norm = dyt.DyT(64, squash="isru")
        save_for_hf(model, out, safe_serialization=True)
    """
    assert fresh(script, out=tmp_path)
    assert dyt.from_pretrained(tmp_path).norm.squash == "isru"


def test_an_unpickled_model_keeps_its_scale_on_a_new_table_and_is_saved(fresh, tmp_path):
    model = dyt.convert(tiny_llama()).eval()
    torch.save(model, tmp_path / "model.pt")
    script = """
        model = torch.load(f"{out}/model.pt", weights_only=False)
        model.set_input_embeddings(torch.nn.Embedding.from_pretrained(model.model.embed_tokens.weight))
        assert hasattr(model.model.embed_tokens, "dyt_scale")
        model(model.dummy_inputs["input_ids"])
        model.save_pretrained(out)
    """
    assert fresh(script, out=tmp_path)
    torch.testing.assert_close(
        dyt.from_pretrained(tmp_path)(**model.dummy_inputs).logits,
        model(**model.dummy_inputs).logits,
    )


def test_an_unpickled_carried_model_refuses_a_new_layer(fresh):
    script = """
        import pytest
        model = torch.load("hub/release-158125f/carried-pickle.pt", weights_only=False)
        with pytest.raises(RuntimeError, match="tokens cannot be replaced"):
            model.tokens = torch.nn.Embedding(12, 8)
    """
    assert fresh(script)


def test_a_folded_layer_that_was_pickled_alone_refuses_an_adapter(fresh, tmp_path):
    model = dyt.from_pretrained(HERE / "hub/release-158125f/folded")
    torch.save(model.model.layers[0].mlp.up_proj, tmp_path / "layer.pt")
    script = """
        import pytest
        layer = torch.load(f"{out}/layer.pt", weights_only=False)
        with pytest.raises(ValueError, match="an adapter would not fit"):
            torch.nn.Module().base_layer = layer
    """
    assert fresh(script, out=tmp_path)


def test_a_concrete_class_is_stopped_before_any_layer_and_an_auto_class_loads(fresh):
    script = """
        import pytest
        from safetensors.torch import load_file
        with pytest.raises(ValueError, match="load it with dyt.from_pretrained"):
            t.LlamaForCausalLM.from_pretrained(f"{stored}/folded")
        model = t.AutoModelForCausalLM.from_pretrained(f"{stored}/folded", trust_remote_code=True)
        outputs = load_file(f"{stored}/outputs.safetensors")
        torch.testing.assert_close(model(outputs["input_ids"]).logits, outputs["folded"])
    """
    assert fresh(script, stored=HERE / "hub/release-158125f")


def test_sentence_transformers_loads_a_t5_by_its_concrete_class(fresh, tmp_path):
    whole, words = build("t5")
    model = dyt.convert(t.T5EncoderModel(whole.config)).eval()
    wanted = model(words("the dog runs", return_tensors="pt").input_ids)[0].mean(dim=1)[0]
    for part in (model, words):
        part.save_pretrained(tmp_path)
    script = """
        from sentence_transformers import SentenceTransformer
        model = SentenceTransformer(out, device="cpu", trust_remote_code=True)
        torch.save(model.encode("the dog runs", convert_to_tensor=True), f"{out}/found.pt")
    """
    assert fresh(script, out=tmp_path)
    torch.testing.assert_close(torch.load(tmp_path / "found.pt"), wanted)
