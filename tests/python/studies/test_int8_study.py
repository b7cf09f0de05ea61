import runpy
import shutil
import sys
from pathlib import Path

import pytest
from trained_models import converted, save, sentences

ROOT = Path(__file__).parents[3]
PAGE = ROOT / "docs/measurements/int8.md"

pytestmark = pytest.mark.filterwarnings("ignore")


def script(name, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [name, *map(str, arguments)])
        patch.setattr("dyt.common.timing._BATCH_SECONDS", 1e-9)
        runpy.run_path(str(ROOT / "studies/int8" / name), run_name="__main__")


def test_a_model_goes_from_the_scripts_into_the_tables(tmp_path):
    text, pairs, results = tmp_path / "other.txt", tmp_path / "pairs.csv", tmp_path / "results"
    text.write_text("\n".join(sentences(50)))
    texts = sentences(20)
    pairs.write_text("".join(f"{texts[i]},{texts[i + 10]},{i}\n" for i in range(10)))
    results.mkdir()
    shutil.copy(ROOT / "studies/int8/results/vela.json", results)
    converted(save("bert", tmp_path / "bert"), tmp_path / "out")
    both = [tmp_path / "out", tmp_path / "files", "--original", tmp_path / "bert"]
    script("export.py", *both, "--peer")
    tests = ["--test", f"other={text}", "--pairs", pairs]
    script("score.py", *both, *tests, "--title", "tiny", "--results", results)
    script("speed.py", tmp_path / "files", "--longest", 8, "--results", results)
    script("page.py", "--page", page := shutil.copy(PAGE, tmp_path), "--results", results)

    rows = [line.split(" | ") for line in Path(page).read_text().splitlines()]
    (row,) = (row for row in rows if row[1:2] == ["other, cosine"])
    assert row[:3] == ["| tiny, no `--int8`, 0 steps", "other, cosine", "1.000"]
    assert float(row[3]) > 0.99
    assert "| 8x8" in (row[0] for row in rows)


def test_the_docs_show_the_committed_results(tmp_path):
    script("page.py", "--page", page := shutil.copy(PAGE, tmp_path))
    assert Path(page).read_bytes() == PAGE.read_bytes()
