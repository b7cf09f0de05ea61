import contextlib
import hashlib
import http.server
import json
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import huggingface_hub.constants
import pytest
import safetensors.torch
import torch
import transformers
from trained_models import build, command, error_line, save

import dyt
from dyt.bench.models import build as build_for_timing
from dyt.bench.models import load_config
from dyt.common.tables import printable
from dyt.common.workspace import Workspace, write_manifest
from dyt.hub import loaded_model
from dyt.hub.checkpoint import source_named
from dyt.trained.pipeline import saving
from dyt.trained.pipeline.steps import Conversion


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save("bert", tmp_path_factory.mktemp("bert"))


@pytest.fixture
def out(tmp_path):
    (tmp_path / "outputs").mkdir()
    return tmp_path / "outputs" / "out"


def refusal(model, out, *options):
    """The message, from a run that left nothing behind."""
    line = error_line(command("convert", model, "-o", out, *options))
    assert not list(out.parent.iterdir())
    return line


def use_hub_at(port, monkeypatch):
    template = f"http://127.0.0.1:{port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
    monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", f"http://127.0.0.1:{port}")
    monkeypatch.setattr(transformers.utils.hub, "_hf_api", None, raising=False)  # keeps the address
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(time, "sleep", lambda _: None)  # between the client's retries


@contextlib.contextmanager
def hub(monkeypatch, cache, folder=None, failing=None):
    """A Hub that serves the files of `folder`, and answers 503 for the one named `failing`."""

    class Files(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.partition("/resolve/")[2].partition("/")[2]
            if name == failing or not (folder and (folder / name).is_file()):
                return self.send_error(503 if name == failing else 404)
            content = (folder / name).read_bytes()
            self.send_response(200)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return self.command == "GET" and self.wfile.write(content)

        def do_GET(self):
            self.do_HEAD()

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Files) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        use_hub_at(server.server_port, monkeypatch)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
        try:
            yield
        finally:
            server.shutdown()


def test_an_unknown_model(out, tmp_path, monkeypatch):
    with hub(monkeypatch, tmp_path / "cache"):
        assert "no such transformers model" in refusal("nobody/nothing", out)


@pytest.mark.parametrize("failing", ["modules.json", "tokenizer_config.json"])
def test_a_failed_download_is_not_taken_for_an_absent_file(
    bert, out, tmp_path, monkeypatch, failing
):
    with hub(monkeypatch, tmp_path / "cache", bert, failing):
        assert "answered 503" in refusal("nobody/bert", out)


def test_no_network(out, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        use_hub_at(closed.getsockname()[1], monkeypatch)
        assert "cannot reach" in refusal("nobody/nothing", out)


def test_folders_that_hold_no_usable_model(tmp_path, bert, out):
    assert "not a folder" in refusal(tmp_path / "absent", out)
    assert "no config.json" in refusal(tmp_path, out)
    broken = shutil.copytree(bert, tmp_path / "broken")
    os.truncate(broken / "model.safetensors", 100)
    assert "cannot load" in refusal(broken, out)
    for path in broken.glob("tokenizer*"):
        path.unlink()
    assert "tokenizer" in refusal(broken, out)
    (broken / "config.json").write_text('{"model_type": "mine", "auto_map": {"AutoConfig": "a.B"}}')
    assert "code of its own" in refusal(broken, out)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda w: {f"_orig_mod.{k}": v for k, v in w.items()}, "unexpected: _orig_mod.embeddings"),
        (lambda w: {k: v for k, v in w.items() if "query" not in k}, "missing: encoder.layer.0.at"),
        (lambda w: w | {"encoder.layer.1.output.dense.bias": torch.ones(16)}, "encoder.layer.1."),
        (lambda w: w | {"pooler.dense.bias": torch.ones(3)}, "another shape: pooler.dense.bias"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_named(tmp_path, bert, out, change, named):
    file = shutil.copytree(bert, tmp_path / "model") / "model.safetensors"
    safetensors.torch.save_file(change(build("bert")[0].state_dict()), file)
    assert named in refusal(file.parent, out)


def test_an_unused_pooler_may_be_missing_and_a_pretraining_head_left_over(tmp_path, bert):
    file = shutil.copytree(bert, tmp_path / "model") / "model.safetensors"
    weights = {k: v for k, v in build("bert")[0].state_dict().items() if "pooler" not in k}
    safetensors.torch.save_file(weights | {"cls.seq_relationship.bias": torch.ones(2)}, file)
    first, second = (
        loaded_model.load(source_named(str(file.parent)), torch.device("cpu"), copies=1)
        for _ in "12"
    )
    assert first.fingerprint == second.fingerprint  # or no run could resume


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation"])
def test_a_kernel_that_a_config_names_is_not_fetched(tmp_path, out, monkeypatch, key):
    fetched = []
    for module, name in (
        (transformers.integrations.hub_kernels, "get_kernel"),
        (transformers.modeling_utils, "lazy_import_flash_attention"),
        (transformers.modeling_utils, "kernelize"),
    ):
        monkeypatch.setattr(module, name, lambda *a, **_: fetched.append(a), raising=False)
    file = save("llama", tmp_path / "model") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {key: "nobody/kernel"}))

    assert command("convert", file.parent, "-o", out, "--minutes", 0).exit_code in (0, 3)
    build_for_timing(load_config(str(file.parent)), torch.float32)
    assert not fetched
    assert "nobody" not in (out / "config.json").read_text()


def test_a_model_too_large_for_memory_is_refused_from_its_config(tmp_path, out):
    sizes = {"hidden_size": 2**16, "intermediate_size": 2**20, "num_hidden_layers": 2}
    transformers.LlamaConfig(**sizes).save_pretrained(tmp_path / "huge")
    assert "too large for memory" in refusal(tmp_path / "huge", out)


def test_bad_data_and_options(tmp_path, bert, out):
    data = tmp_path / "data.txt"
    assert "does not exist" in refusal(bert, out, "--data", data)
    data.write_text("\n\n")
    assert "no text" in refusal(bert, out, "--data", data)
    data.write_text("the dog\nthe dog")
    assert "only one example" in refusal(bert, out, "--data", data)
    assert "--minutes" in refusal(bert, out, "--minutes", "nan")
    assert "keep='x'" in refusal(bert, out, "--keep", "x")
    assert "--device abacus" in refusal(bert, out, "--device", "abacus")


def test_a_disk_that_is_already_too_full(bert, out, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert "disk is too full" in refusal(bert, out)


def test_a_write_that_fails_keeps_the_old_output(bert, out):
    out.mkdir()
    (out / "conversion.json").write_text("old")
    write_manifest(out)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk(*_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Conversion, "after_step", fill_the_disk)
        try:
            result = command("convert", bert, "-o", out, "--minutes", 0.001, "--overwrite")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "disk is full" in error_line(result)
    assert [path.read_text() for path in out.glob("[!.]*")] == ["old"]


def test_only_an_earlier_output_is_replaced_and_only_when_asked(bert, out):
    arguments = ["convert", bert, "-o", out, "--minutes", 0]
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    assert "never replaced" in error_line(command(*arguments, "--overwrite"))
    (out / "conversion.json").write_text("old")
    assert "--overwrite" in error_line(command(*arguments))
    # With no list of files, a user's edit cannot be told from dyt's own file.
    assert "never replaced" in error_line(command(*arguments, "--overwrite"))
    assert sorted(path.read_text() for path in out.iterdir()) == ["mine", "old"]
    assert "in use" in error_line(command("convert", bert, "-o", bert, "--overwrite"))


def test_two_runs_cannot_share_an_output(bert, out):
    with Workspace(out, marker="conversion.json", overwrite=False) as first:
        assert "another run" in error_line(command("convert", bert, "-o", out))
        assert first.result.is_dir()


def test_an_old_output_comes_back_after_a_kill_between_the_two_renames(bert, out):
    (out.parent / "out.partial/replaced").mkdir(parents=True)
    (out.parent / "out.partial/settings.json").write_text('{"dyt": "0"}')
    (out.parent / "out.partial/replaced/conversion.json").write_text("old")
    assert "--overwrite" in error_line(command("convert", bert, "-o", out))
    assert (out / "conversion.json").read_text() == "old"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_resumes_with_the_same_settings_only(bert, out, number):
    arguments = ["convert", bert, "-o", out, "--json", "--minutes"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Conversion, "after_step", lambda *_: signal.raise_signal(number))
        result = command(*arguments, 0.02)
    assert (result.exit_code, out.exists()) == (130, False)
    assert "unfinished" in error_line(command("probe", bert, "-o", out, "--overwrite"))
    assert "different minutes" in error_line(command(*arguments, 0.01))
    result = command(*arguments, 0.02)
    assert "Resuming after 2 steps" in result.stderr
    assert [path.name for path in out.parent.iterdir()] == ["out"]


KILLED_AT_STEP_3 = """
import os, signal
from dyt.cli import app
from dyt.trained.pipeline import checkpoints
from dyt.trained.pipeline import steps as conversion
checkpoints.Checkpoints.save_if_due = checkpoints.Checkpoints.save
def after_step(_, student, step):
    if step.steps == 3:
        os.kill(os.getpid(), signal.SIGKILL)
conversion.Conversion.after_step = after_step
app()
"""


def test_a_killed_run_leaves_no_output_and_resumes(bert, out):
    arguments = ["convert", str(bert), "-o", str(out), "--minutes", "0.04", "--json"]
    killed = subprocess.run([sys.executable, "-c", KILLED_AT_STEP_3, *arguments], check=False)
    assert (killed.returncode, out.exists()) == (-signal.SIGKILL, False)
    result = command(*arguments)
    assert "Resuming after 3 steps" in result.stderr
    assert json.loads(result.stdout)["steps"] > 3
    assert isinstance(dyt.from_pretrained(out).embeddings.LayerNorm, dyt.DyT)


def test_control_characters_in_the_users_text_do_not_reach_the_terminal():
    assert printable("a\x1b[2J\nb é") == r"a\x1b[2J\nb é"


@pytest.mark.parametrize("is_lost", [False, True])
def test_a_nan_on_one_side_fails_the_check_of_the_saved_model(bert, out, monkeypatch, is_lost):
    def with_nan(model):
        model.embeddings.word_embeddings.weight.data.fill_(torch.nan)
        return model

    check, load = saving._check_reload, saving.from_pretrained
    if is_lost:
        monkeypatch.setattr(saving, "_check_reload", lambda m, *rest: check(with_nan(m), *rest))
    else:
        monkeypatch.setattr(saving, "from_pretrained", lambda folder: with_nan(load(folder)))
    result = command("convert", bert, "-o", out, "--steps", 0)
    assert "does not load as it was saved" in error_line(result)
    assert not out.exists()
