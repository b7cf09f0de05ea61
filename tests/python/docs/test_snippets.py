"""Every block of README.md and docs/ runs, or is tied to something that does."""

import pytest
from docs import snippets, stand_ins
from docs.pages import PAGES, blocks, commands, page_name

BLOCKS = [block for page in PAGES for block in blocks(page)]


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_no_block_escapes_and_quoted_lines_stand_in_their_files(page):
    for block in blocks(page):
        snippets.check_form(block)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.hub] if snippets.needs_hub(page) else [])
        for page in PAGES
        if snippets.own_blocks(page, "python", "sh")
    ],
    ids=page_name,
)
def test_the_page_runs_from_top_to_bottom(page, tmp_path):
    snippets.run_page(page, tmp_path)


@pytest.mark.parametrize(
    "block", [block for page in PAGES for block in snippets.own_blocks(page, "c", "cpp")], ids=str
)
def test_the_block_compiles_links_and_runs(block, tmp_path):
    snippets.compile_block(block, tmp_path)


def test_each_stand_in_is_for_a_command_that_the_manual_has():
    lines = [line for block in BLOCKS if block.language == "sh" for line in commands(block.text)]
    tables = (stand_ins.MODELS, stand_ins.VALUES, stand_ins.ARGUMENTS, stand_ins.DATA)
    assert [word for table in tables for word in table if word not in "\n".join(lines)] == []
