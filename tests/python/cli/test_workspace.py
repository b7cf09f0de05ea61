"""No run deletes what the user made, in the output or beside it."""

import os
import stat

import pytest

from dyt.common.errors import UserError
from dyt.common.workspace import MANIFEST, Workspace

OLD = {"marker": "old", "stale/weights": "old", "norms/1": "old"}
NEW = {"marker": "new", "norms/2": "new"}
MINE = {"README.md": "mine", ".git/objects/a": "mine", "norms/notes": "mine"}


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def held(folder):
    files = (p for p in folder.rglob("*") if p.is_file() and p.name != MANIFEST)
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def workspace(out):
    return Workspace(out, marker="marker", overwrite=True, resumes=True)


def publish(out, files, meanwhile=lambda: None):
    with workspace(out) as work:
        work.claim({"dyt": "0", "files": list(files)})
        put(work.result, files)
        meanwhile()
        work.publish()


@pytest.fixture
def out(tmp_path):
    publish(tmp_path / "out", OLD)
    return tmp_path / "out"


def test_overwriting_replaces_the_commands_files_and_keeps_the_users(out):
    put(out, MINE)
    (out / "link").symlink_to("nowhere")
    publish(out, NEW)
    publish(out, NEW)
    assert held(out) == NEW | MINE
    assert (out / "link").is_symlink()
    assert not (out / "stale").exists()
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize("name", ["marker", "stale/weights", "norms/2"])
@pytest.mark.parametrize("during_the_run", [False, True])
def test_a_changed_file_or_one_in_the_way_stops_the_run(out, name, during_the_run):
    def change():
        put(out, {name: "mine"})

    if not during_the_run:
        change()
    with pytest.raises(UserError, match=name):
        publish(out, NEW, change)
    assert held(out) == OLD | {name: "mine"}


def test_the_users_files_come_back_after_a_kill_while_publishing(out, monkeypatch):
    put(out, MINE)
    with monkeypatch.context() as patch:
        patch.setattr("dyt.common.workspace._retire", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            publish(out, NEW)
    with workspace(out):
        assert held(out) == NEW | MINE


def test_the_users_files_in_the_partial_folder_stay(out):
    partial = out.with_name("out.partial")
    with workspace(out) as work:
        work.claim({"dyt": "0", "files": "others"})
    put(partial, MINE)
    publish(out, NEW)
    assert (held(out), held(partial)) == (NEW, MINE)


def test_a_folder_that_only_looks_like_unfinished_work_is_left_alone(out):
    files = {"settings.json": '{"theme": "dark"}', "result/table.csv": "mine"}
    put(out.with_name("out.partial"), files)
    with pytest.raises(UserError, match="in the way"):
        publish(out, NEW)
    assert held(out.with_name("out.partial")) == files


def test_files_get_the_mode_of_the_umask(out):
    before = os.umask(0o027)
    try:
        publish(out, NEW, lambda: (out.with_name("out.partial") / "result/marker").chmod(0o600))
    finally:
        os.umask(before)
    assert stat.S_IMODE((out / "marker").stat().st_mode) == 0o640
