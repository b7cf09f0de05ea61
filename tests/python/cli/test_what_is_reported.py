"""What is reported was measured on what will run, and on examples that nothing was fitted on."""

import json

import pytest
import torch
from task_models import (
    both_saved,
    classifier,
    divergence,
    encoded,
    gpt2,
    lookups,
    report,
    saved,
    table,
    texts,
    tokenizer,
    with_curves,
)
from trained_models import converted

import dyt
from dyt.ops import dispatch
from dyt.trained.fitting import calibration
from dyt.trained.pipeline.steps import Conversion

pytestmark = pytest.mark.filterwarnings("ignore")

TEXTS = texts(90)
ROWS = {tuple(row): text for row, text in zip(tokenizer()(TEXTS)["input_ids"], TEXTS, strict=True)}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A classifier for bfloat16: the arguments of `dyt eval`, and what was never fitted on."""
    folder, seen = tmp_path_factory.mktemp("run"), set()
    source = saved(folder / "model", classifier(["a", "b"], TEXTS), tokenizer())
    data = table(folder / "data.jsonl", text=TEXTS, label=[0, 1] * 45)

    def fit(self, calibrated=Conversion._calibrated):
        with lookups() as rows:
            model = calibrated(self)
        seen.update(rows)
        return model

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Conversion, "_calibrated", fit)
        options = ["--steps", 0, "--dtype", "bfloat16", "--method", "curve"]
        converted(source, folder / "out", *options, *data)
    unseen = [text for row, text in ROWS.items() if row not in seen]
    return ["eval", folder / "out", "--original", source, *data], unseen


@pytest.mark.parametrize("labels", [[], ["--label", "label"]])
def test_of_the_data_of_the_fit_only_the_rest_is_scored(run, labels):
    arguments, unseen = run
    with lookups() as rows:
        found = report(*arguments, *labels)
    assert {ROWS[row] for row in rows if row in ROWS} == set(unseen)
    assert found["examples"] == len(unseen) == 30


@torch.no_grad()
def test_a_folder_for_bfloat16_is_scored_in_it_as_it_was_when_it_was_converted(run):
    (arguments, unseen), folder = run, run[0][1]
    found, batch = report(*arguments), encoded(unseen)
    theirs = classifier(["a", "b"], TEXTS)(**batch).logits.softmax(-1)
    exact, narrow = (
        divergence(model(**batch).logits.float().softmax(-1), theirs)
        for model in (dyt.from_pretrained(folder), dyt.from_pretrained(folder).bfloat16())
    )
    assert found["dtype"] == "bfloat16"
    assert abs(found["divergence"]["converted"] - narrow) < 0.3 * abs(exact - narrow)
    record = json.loads((folder / "conversion.json").read_text())
    stored = record["quality"][record["saved"]]["measures"]["divergence"]["mean"]
    assert found["divergence"]["converted"] == pytest.approx(stored, rel=1e-4)


def test_scoring_runs_the_kernel_and_never_the_formula(run, monkeypatch):
    arguments, batch = run[0], encoded(TEXTS)
    model, original = dyt.from_pretrained(arguments[1]), classifier(["a", "b"], TEXTS)
    dtypes, kernel = set(), dispatch.kernel_forward
    monkeypatch.setattr(dispatch, "formula", None)
    monkeypatch.setattr(
        dispatch, "kernel_forward", lambda x, *y: dtypes.add(x.dtype) or kernel(x, *y)
    )
    report(*arguments)
    assert dtypes == {torch.bfloat16}
    dyt.evaluate(model, original, [batch])
    assert dtypes == {torch.bfloat16, torch.float32}


@pytest.mark.parametrize("count", [3, 19])
def test_as_many_examples_are_scored_as_were_asked_for(run, tmp_path, count):
    original = gpt2()
    writer = ["eval", *both_saved(tmp_path, with_curves(original, encoded(TEXTS)), original)]
    new = table(tmp_path / "data.jsonl", text=texts(200, seed=1), label=[0, 1] * 100)
    fitted, builtin = run[0], run[0][:-2]
    for arguments in (fitted, builtin, [*builtin, *new, "--label", "label"], writer, writer + new):
        assert report(*arguments, "--examples", count)["examples"] == count


def test_a_fit_that_loses_to_the_plain_swap_keeps_its_own_name_and_figures(tmp_path, monkeypatch):
    others, convert = texts(90, seed=1), calibration.FrontEnd.convert
    original = classifier(["score"], TEXTS, others, sentence_transformers={})

    def badly(*arguments, **options):
        layers = convert(*arguments, **options)
        list(layers.values())[-1].weight.data.neg_()
        return layers

    monkeypatch.setattr(calibration.FrontEnd, "convert", badly)
    source = saved(tmp_path / "model", original, tokenizer())
    data = table(tmp_path / "data.jsonl", query=TEXTS, passage=others)
    result, record = converted(source, tmp_path / "out", "--steps", 0, *data)
    swap, fit = (q["measures"]["rank_correlation"]["mean"] for q in record["quality"].values())
    assert fit < 0 < swap
    assert (record["task"], record["saved"]) == ("reranking", "plain_swap")
    assert "Saved the plain swap model" in result.stdout
    assert {layer["alpha"] for layer in record["replaced"].values()} == {0.5}
