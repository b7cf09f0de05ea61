"""The runner fails on the faults that it is there to find."""

import pytest
from docs import snippets
from docs.pages import anchors, blocks, links


def fenced(language, text, mark=None):
    return f"<!-- {mark} -->\n" * bool(mark) + f"```{language}\n{text}\n```\n\n"


@pytest.fixture
def check(tmp_path):
    def check(markdown):
        page, scratch = tmp_path / "page.md", tmp_path / "scratch"
        page.write_text(markdown)
        scratch.mkdir()
        for block in blocks(page):
            snippets.check_form(block)
        snippets.run_page(page, scratch)
        for block in snippets.own_blocks(page, "c", "cpp"):
            snippets.compile_block(block, scratch)
        return scratch

    return check


FAULTS = {
    "indented": ("Text.\n\n    dyt info\n", "between fences"),
    "html": ("<pre>dyt info</pre>\n", "between fences"),
    "no language": (fenced("", "dyt info"), "nothing would check"),
    "unknown language": ("- item\n\n  ~~~bash\n  dyt info\n  ~~~\n", "nothing would check"),
    "cmake on its own": (fenced("cmake", "project(x)"), "nothing would check"),
    "part of a line": (fenced("sh", "make", "from: .ci/run"), "lacks"),
    "no such source": (fenced("sh", "make test", "from: .ci/absent"), "there is no"),
    "python": (fenced("python", "assert 1 == 2, 'wrong sum'"), "wrong sum"),
    "output": (fenced("python", "print(1)") + fenced("text", "2", "output"), "printed"),
    "early in a pipe": (fenced("sh", "false | cat\ntrue"), "false"),
    "flag": (fenced("sh", "dyt info --absent"), "No such option"),
    "script's flag": (fenced("sh", "python studies/conversion/table.py --absent"), "ended with"),
    "pip outside CI": (fenced("sh", "pip install '.[absent]'"), "no script in .ci"),
    "make outside CI": (fenced("sh", "make clean"), "no script in .ci"),
    "step that is not run": (fenced("sh", "tools/gpu-check.sh no-such-step"), "lacks"),
    "c": (fenced("c", "#include <dyt/dyt.h>\nint f(void) { return dyt_absent(); }"), "dyt_absent"),
    "exit status": (fenced("c", "int main(void) { return 1; }"), "scratch/block"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails(check, fault):
    markdown, message = FAULTS[fault]
    with pytest.raises(AssertionError, match=message):
        check(markdown)


def test_blocks_share_their_names_and_their_folder(check):
    scratch = check(
        fenced("python", "from pathlib import Path")
        + fenced("sh", "name=a\necho 6 \\\n  > $name  # a comment")
        + fenced("python", "Path('b').write_text(str(7 * int(Path('a').read_text())))")
    )
    assert (scratch / "b").read_text() == "42"


def test_anchors_links_and_hub_models_are_found(tmp_path):
    page = tmp_path / "page.md"
    table = "| a |\n| --- |\n| [b](c.md#d) ![e](f.png) |\n\n"
    code = fenced("python", "# no heading\nAutoModel.from_pretrained('some/model')")
    page.write_text(f"# `dyt.DyT`, C++ too\n\n{table}{code}## Cost\n\n## Cost\n")
    assert anchors(page) == {"dytdyt-c-too", "cost", "cost-1"}
    assert links(page) == ["c.md#d", "f.png"]
    assert snippets.needs_hub(page)
