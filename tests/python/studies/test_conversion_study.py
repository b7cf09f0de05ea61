import json
import runpy
import sys
from pathlib import Path

import pytest
from trained_models import save, sentences

ROOT = Path(__file__).parents[3]
PAGE = ROOT / "docs/measurements/conversion.md"


def script(name, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [name, *map(str, arguments)])
        patch.syspath_prepend(ROOT / "studies/conversion")
        runpy.run_path(str(ROOT / "studies/conversion" / name), run_name="__main__")


def test_a_run_goes_from_the_script_into_the_table(tmp_path):
    model, text, page = tmp_path / "tiny", tmp_path / "other.txt", tmp_path / "page.md"
    text.write_text("\n".join(sentences(50)))
    page.write_bytes(PAGE.read_bytes())
    results = ["--results", tmp_path / "results"]
    script("measure.py", save("llama", model), "--test", text, *results, "--minutes", 0)
    script("table.py", "--page", page, *results)

    figures = json.loads(next((tmp_path / "results").iterdir()).read_text())["figures"]
    assert 0 < figures["float32"] <= figures["worst window"]
    assert f"| tiny | 16 | {figures['float32']:.3f} |" in page.read_text()
    assert "| gpt2" not in page.read_text()


def test_the_cost_of_probing_is_given_for_each_number_of_batches(tmp_path, capsys):
    script("probe_cost.py", save("bert", tmp_path), "--batches", 1, 2, "--rounds", 1)
    assert [line[:9] for line in capsys.readouterr().out.splitlines()] == ["1 batches", "2 batches"]


def test_the_docs_show_the_committed_results(tmp_path):
    page = tmp_path / "page.md"
    page.write_bytes(PAGE.read_bytes())
    script("table.py", "--page", page)
    assert page.read_bytes() == PAGE.read_bytes()
