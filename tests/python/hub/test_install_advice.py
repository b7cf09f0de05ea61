"""The name dyt on PyPI is not ours, so nothing may advise installing by it."""

import re
from pathlib import Path

import pytest
import transformers
from docs.pages import ROOT

import dyt

BY_NAME = re.compile(r"""pip install\s+(-\S+\s+)*['"]?dyt\b(?!(\[[\w,]+\])? @ )""")
EARLIER = Path(__file__).parent / "release-158125f/curve"


def test_no_message_or_page_advises_it():
    files = [*(ROOT / "python").rglob("*.py"), *(ROOT / "docs").rglob("*.md"), ROOT / "README.md"]
    assert [file.name for file in files if BY_NAME.search(file.read_text("utf-8"))] == []


@pytest.mark.parametrize("loader", [dyt, transformers.AutoConfig], ids=["model", "config"])
def test_a_folder_with_that_advice_loses_it_when_it_is_saved_again(loader, tmp_path):
    assert BY_NAME.search((EARLIER / "config.json").read_text())
    loader.from_pretrained(EARLIER).save_pretrained(tmp_path)
    saved = (tmp_path / "config.json").read_text()
    assert not BY_NAME.search(saved)
    assert "pip install . in a clone" in saved
    with pytest.raises(ValueError, match=r"load it with dyt\.from_pretrained"):
        transformers.GPT2LMHeadModel.from_pretrained(tmp_path)
