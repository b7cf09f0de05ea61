"""`dyt eval --label` maps each label once, by name, and leaves out the hidden ones."""

import datasets
import pytest
import torch
from task_models import bert, both_saved, classifier, encoded, report, table, texts, with_curves

TEXTS = texts(30)


def arguments_for(folder, original):
    return ["eval", *both_saved(folder, with_curves(original, encoded(TEXTS)), original)]


def own_classes(folder, names):
    """The arguments for a classifier, and the name of the class that it gives each text."""
    original = classifier(names, TEXTS)
    answers = [names[i] for i in original(**encoded(TEXTS)).logits.argmax(dim=1)]
    assert set(answers) == set(names)
    return [*arguments_for(folder, original), "--label", "label"], answers


def test_a_parquet_files_classes_are_matched_by_name_in_any_order(tmp_path):
    arguments, answers = own_classes(tmp_path, ["sad", "glad"])
    classes = datasets.ClassLabel(names=["glad", "sad"])
    features = datasets.Features({"text": datasets.Value("string"), "label": classes})
    rows = {"text": TEXTS, "label": [-1] * 4 + answers[4:]}
    datasets.Dataset.from_dict(rows, features).to_parquet(tmp_path / "data.parquet")
    found = report(*arguments, "--data", tmp_path / "data.parquet")
    assert (found["examples"], found["accuracy"]["original"]) == (26, 1)


@pytest.mark.parametrize("form", [str, int])
def test_a_class_that_is_named_by_a_number_is_not_taken_for_that_place(tmp_path, form):
    arguments, answers = own_classes(tmp_path, ["1", "10", "0"])
    data = table(tmp_path / "data.jsonl", text=TEXTS, label=list(map(form, answers)))
    assert report(*arguments, *data)["accuracy"]["original"] == 1


def test_a_benchmarks_test_split_with_hidden_scores_is_left_out(tmp_path):
    original, others = bert(), texts(30, seed=1)
    with torch.no_grad():
        means = [[original(**encoded(x))[0].mean(1) for x in side] for side in (TEXTS, others)]
    scores = torch.cosine_similarity(*map(torch.cat, means)).tolist()
    (data := tmp_path / "data").mkdir()
    table(data / "validation.jsonl", sentence1=TEXTS, sentence2=others, label=scores)
    table(data / "test.jsonl", sentence1=others[::-1], sentence2=TEXTS, label=[-1.0] * 30)
    found = report(*arguments_for(tmp_path, original), "--data", data, "--label", "label")
    assert (found["examples"], found["spearman"]["original"]) == (30, pytest.approx(1))
