import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from trained_models import converted, save, sentences

ROOT = Path(__file__).parents[3]
PAGE = ROOT / "docs/measurements/int8.md"

pytestmark = pytest.mark.filterwarnings("ignore")


def script(name, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [name, *map(str, arguments)])
        patch.setattr("dyt.common.timing._BATCH_SECONDS", 1e-9)
        patch.syspath_prepend(ROOT / "studies/int8")
        runpy.run_path(str(ROOT / "studies/int8" / name), run_name="__main__")


def test_a_model_goes_from_the_scripts_into_the_tables(tmp_path):
    parts = [modules.Transformer(str(save("bert", tmp_path / "bert"))), modules.Pooling(16, "mean")]
    model, texts = SentenceTransformer(modules=parts, device="cpu"), sentences(40)
    model.save(str(tmp_path / "tiny"), create_model_card=False)
    # The labels are the original's own cosines.
    labels = model.similarity_pairwise(model.encode(texts[:20]), model.encode(texts[20:])).tolist()
    pairs, results = tmp_path / "pairs.csv", ["--results", tmp_path / "results"]
    pairs.write_text("".join(f"{texts[i]},{texts[i + 20]},{labels[i]}\n" for i in range(20)))
    converted(tmp_path / "tiny", tmp_path / "out", "--int8")
    options = ["--original", tmp_path / "tiny", "--test", pairs, "--files", tmp_path / "files"]
    toolchains = ["--length", 16, "--in", "float32", "runtime", "qdq", "litert"]
    script("score.py", tmp_path / "out", *options, *results, *toolchains)
    script("speed.py", tmp_path / "files", "--longest", 8, *results)
    script("page.py", "--page", page := shutil.copy(PAGE, tmp_path), *results)

    scores = json.loads((tmp_path / "results/tiny.json").read_text())["scores"]
    assert min(each["original"]["score"] for each in scores.values()) > 95
    text = Path(page).read_text()
    assert "| tiny: Spearman | PyTorch, float32 | 100.0 |" in text
    assert "| tiny | Ethos-U85-256 | 0 | 0 |" in text
    assert "| 8x8" in text


def test_the_docs_show_the_committed_results(tmp_path):
    script("page.py", "--page", page := shutil.copy(PAGE, tmp_path))
    assert Path(page).read_bytes() == PAGE.read_bytes()
