"""No local path is left in a folder's JSON, and nothing that the model needs is lost."""

import json

import pytest

from dyt.trained.pipeline.privacy import REMOVED, remove_paths

PATHS = [
    "/home/alice/clients/data",
    "/alice.csv",
    "/My Drive/alice smith/data",
    "~/alice",
    "./alice",
    "../alice/data",
    "$HOME/alice",
    r"C:\Users\alice\data",
    "d:/alice",
    r"\\server\alice",
    "file:///home/alice",
]


def cleaned(folder, name, content):
    (file := folder / name).parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(content))
    remove_paths(folder)
    return json.loads(file.read_text())


@pytest.mark.parametrize("name", ["config.json", "1_Pooling/config.json", "conversion.json"])
@pytest.mark.parametrize("path", PATHS)
def test_a_path_is_removed_wherever_it_is(tmp_path, name, path):
    settings = {
        "notes": f"trained from {path} in May",
        "command": ["train.py", f"--data={path}"],
        "runs": [{"log": f"see https://example.org/a/b, or '{path}'"}],
        "label_source": path,
        "weights": {path: 0.5, f"{path}/labels": [1]},
    }
    public = cleaned(tmp_path, name, settings)
    assert "alice" not in json.dumps(public)
    assert public["notes"] == f"trained from {REMOVED}"
    assert public["runs"] == [{"log": f"see https://example.org/a/b, or '{REMOVED}"}]


def test_a_config_loses_the_settings_that_are_paths(tmp_path):
    paths = {"base": "/models/base", "cache_dir": "mine", "data_files": {"train": "notes.csv"}}
    assert cleaned(tmp_path, "config.json", paths | {"width": 8}) == {"width": 8}


KEPT = {
    "config.json": {
        "id2label": {"0": "/m/09x0r"},
        "label2id": {"/m/09x0r": 0},
        "task_specific_params": {"shell": {"prefix": "run /bin/sh: "}},
        "source": "https://example.org/a/b?next=/c/d",
        "weights_file": "s3://bucket/a/b",
        "base_model": "google/t5-small",
        "notes": "input/output/both, 1/2/2024, a / b / c, </s></s>",
    },
    "tokenizer_config.json": {
        "eos_token": "/end/",
        "added_tokens_decoder": {"5": {"content": "/usr/bin/"}},
        "chat_template": "Files are in /mnt/data/. {{ messages }}",
    },
    "config_sentence_transformers.json": {"prompts": {"query": "Search /usr/share/doc: "}},
    "modules.json": [{"path": "1_Pooling"}, {"path": ""}],
    "vocab.json": {"../../": 0, "path": 1},
    "tokenizer.json": {"model": {"merges": [["../", "../x"]]}},
}


@pytest.mark.parametrize("name", KEPT)
def test_labels_tokens_templates_and_urls_stay(tmp_path, name):
    assert cleaned(tmp_path, name, KEPT[name]) == KEPT[name]
