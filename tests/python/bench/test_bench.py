"""The benchmark's harness. No test here depends on how long anything takes."""

import json
import types
from functools import partial

import pytest
import torch
from typer.testing import CliRunner

import dyt
from dyt.bench import layers, models, peers, results
from dyt.cli import app
from dyt.common import timing


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(timing, "_BATCH_SECONDS", 1e-9)
    monkeypatch.setattr(layers, "SHAPES", ((2, 8), (128, 800)))
    monkeypatch.setattr(layers, "ROUNDS", 3)
    monkeypatch.setattr(models, "ROUNDS", 2)


def test_jobs_take_turns_and_are_timed_per_call():
    now, log = [0.0], []

    def job(name, seconds):
        now[0] += seconds
        log.append(name)

    jobs = {"slow": partial(job, "slow", 2.0), "fast": partial(job, "fast", 1e-4)}
    samples = timing.interleave(jobs, 5, lambda: now[0])
    assert samples == {"slow": pytest.approx([2.0] * 5), "fast": pytest.approx([1e-4] * 5)}
    assert "fast" in log[log.index("slow", 2) : -log[::-1].index("slow") - 1]


@pytest.mark.parametrize(("rounds", "low", "high"), [(6, 1, 6), (11, 2, 10), (15, 4, 12)])
def test_the_interval_has_the_ranks_of_the_sign_tests_table(rounds, low, high):
    found = timing.speedup(range(1, rounds + 1), [1] * rounds)
    assert found == timing.Estimate((rounds + 1) / 2, low, high)


def test_a_speedup_is_over_the_fastest_peer(monkeypatch):
    samples = {"ours": [1, 1, 1], "a": [5, 5, 5], "b": [3, 3, 3]}
    monkeypatch.setattr(results, "interleave", lambda *arguments: samples)
    wanted = {"best": ("ours", ["a", "b", "absent"]), "none": ("ours", ["absent"])}
    row = results.compare("suite", "case", torch.float32, {}, wanted, 3)
    assert row.speedups == {"best": timing.Estimate(3, 3, 3)}


def test_a_compiled_peer_without_vector_code_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda module, **options: module)
    with pytest.raises(RuntimeError, match="no vector code"):
        peers.compiled(torch.nn.RMSNorm(8), torch.randn(2, 8))


@pytest.mark.usefixtures("quick")
def test_the_command_prints_a_table_or_json():
    assert "LayerNorm" in CliRunner().invoke(app, ["bench"]).stdout
    report = json.loads(CliRunner().invoke(app, ["bench", "--json", "--threads", "1"]).stdout)
    assert (report["format_version"], report["backend"]) == (1, dyt.backend())
    assert [(row["suite"], row["case"]) for row in report["rows"]] == 2 * [
        ("forward", "2 x 8"),
        ("forward", "128 x 800"),
        ("forward + backward", "128 x 800"),
    ]


@pytest.fixture
def llama(tmp_path):
    from transformers import LlamaConfig

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 9}
    LlamaConfig(num_hidden_layers=2, architectures=["LlamaForCausalLM"], **sizes).save_pretrained(
        tmp_path
    )
    return str(tmp_path)


def test_the_three_models_differ_in_their_norms_and_the_recipes_scale_alone(llama):
    variants = models.three_ways(models.build(models.load_config(llama), torch.float32))
    names = [name for name, _ in variants["norm"].named_modules()]
    kinds = {
        k: [type(m.get_submodule(name)).__name__ for name in names] for k, m in variants.items()
    }
    assert "model.embed_tokens.dyt_scale.scale" in variants["dyt"].state_dict()
    changed = {triple for triple in zip(*kinds.values(), strict=True) if len(set(triple)) > 1}
    assert changed == {("LlamaRMSNorm", "DyT", "_Nothing")}
    assert all("LlamaRMSNorm" not in kinds[name] for name in ("dyt", "no layer"))
    assert len({model.lm_head.weight.data_ptr() for model in variants.values()}) == 1


@pytest.mark.usefixtures("quick")
def test_a_model_is_timed_for_the_rounds_asked(llama, monkeypatch):
    asked, interleave = [], results.interleave
    monkeypatch.setattr(results, "interleave", lambda *a: asked.append(a[1]) or interleave(*a))
    options = ["--eager", "--mode", "inference", "--rounds", "7"]
    assert CliRunner().invoke(app, ["bench", "--model", llama, *options]).exit_code == 0
    assert asked == [7]


@pytest.mark.usefixtures("quick")
def test_a_language_model_is_timed_in_three_modes(llama):
    done = CliRunner().invoke(app, ["bench", "--model", llama, "--eager", "--json"])
    rows = json.loads(done.stdout)["rows"]
    assert [row["case"] for row in rows] == [
        "inference, eager",
        "training, eager",
        "decoding, eager",
    ]
    assert list(rows[0]["microseconds"]) == ["norm", "dyt", "no layer"]


def test_the_help_names_each_preset_and_mode_and_the_usual_rounds():
    words = CliRunner().invoke(app, ["bench", "--help"], env={"COLUMNS": "300"}).stdout
    assert all(str(word) in words for word in (*models.PRESETS, *models.MODES, models.ROUNDS))


def test_a_model_too_large_is_refused_before_it_is_built(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    done = CliRunner().invoke(app, ["bench", "--model", str(tmp_path)])
    assert (done.exit_code, done.stderr.count("\n")) == (1, 1)
    assert "billion parameters" in done.stderr


def test_info_names_a_vector_back_end():
    lines = CliRunner().invoke(app, ["info"]).stdout.splitlines()
    backend = next(line.split()[-1] for line in lines if line.startswith("back end"))
    assert backend.split("-")[1] in ("avx512", "avx2", "sse2", "neon")


def test_info_says_why_no_cuda_kernel_is_in_use(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for built, words in (("sm_90", "sees no NVIDIA GPU"), ("", "this build has no CUDA kernels")):
        monkeypatch.setattr("dyt._core.layer.cuda_architectures", partial(str, built))
        assert words in CliRunner().invoke(app, ["info"]).stdout


def test_a_compiled_peer_with_other_values_is_refused(monkeypatch):
    counts = types.SimpleNamespace(generated_cpp_vec_kernel_count=0)

    def skipping_half(x):
        counts.generated_cpp_vec_kernel_count += 1
        return torch.nn.functional.rms_norm(x, (8,)) * (torch.arange(8) < 4)

    monkeypatch.setattr(peers, "inductor_metrics", lambda: counts)
    monkeypatch.setattr(torch, "compile", lambda *_, **__: skipping_half)
    with pytest.raises(RuntimeError, match="other values than the module"):
        peers.compiled(torch.nn.RMSNorm(8), torch.ones(2, 8))
