"""What the manual points to exists: pages, headings, files, targets and models."""

import re
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from docs import stand_ins
from docs.pages import FOLDERS, PAGES, ROOT, anchors, code_spans, links, page_name

PACKAGE = ROOT / "python/dyt"


def local_links(page):
    """Each link's file and anchor."""
    parts = [urlsplit(link) for link in links(page)]
    return [
        ((page.parent / unquote(part.path)).resolve() if part.path else page, part.fragment)
        for part in parts
        if not part.scheme
    ]


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_links_and_anchors_resolve(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in local_links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_index_lists_every_page_and_every_picture_is_shown():
    index = ROOT / "docs/index.md"
    assert index in {file for file, _ in local_links(ROOT / "README.md")}
    listed = {index, *(file for file, _ in local_links(index))}
    assert set((ROOT / "docs").rglob("*.md")) - listed == set()
    linked = {file for page in PAGES for file, _ in local_links(page)}
    assert set((ROOT / "docs/images").iterdir()) - linked == set()


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_paths_and_make_targets_in_the_text_exist(page):
    spans = code_spans(page)
    words = [word for span in spans for word in span.split()]
    # A capital marks a placeholder, as in NAME.hpp.
    paths = [word for word in words if re.fullmatch(rf"{FOLDERS}/[a-z0-9_./*-]+", word)]
    inside = "|".join(folder.name for folder in PACKAGE.iterdir() if folder.is_dir())
    paths += [f"python/dyt/{word}" for word in words if re.fullmatch(rf"({inside})/\S+\.py", word)]
    assert [path for path in paths if not any(ROOT.glob(path))] == []
    targets = re.findall(r"^([\w./-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert {span.split()[1] for span in spans if span.startswith("make ")} - set(targets) == set()


def test_the_architecture_names_each_folder_of_the_package():
    folders = {f"{file.parent.name}/" for file in PACKAGE.glob("*/__init__.py")}
    assert folders - set(code_spans(ROOT / "docs/reference/architecture.md")) == set()


@pytest.mark.hub
@pytest.mark.parametrize("name", stand_ins.MODELS)
def test_the_hub_has_the_models_that_tiny_ones_stand_in_for(name):
    with open(huggingface_hub.hf_hub_download(name, "config.json")) as config:
        assert "model_type" in config.read()
