"""Lists what a command wrote into a folder, so that a later run deletes nothing else."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
from pathlib import Path

from dyt.common.errors import UserError

NAME = ".dyt-files.json"
VERSION = 1
_BLOCK_BYTES = 2**20


def write(folder: Path) -> None:
    """Lists each file with its digest, and gives it the umask's mode, as safetensors does not."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    digests = {path.relative_to(folder).as_posix(): _digest(path) for path in files}
    (folder / NAME).write_text(json.dumps({"version": VERSION, "sha256": digests}, indent=1))
    for path in files:
        shutil.copymode(folder / NAME, path)


def written_files(folder: Path) -> list[Path]:
    """The listed files that are still there. Raises if the user has changed one."""
    try:
        listed = dict(json.loads((folder / NAME).read_bytes())["sha256"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        raise UserError(
            f"{folder} has no readable {NAME} to tell dyt's files from yours, so it is never "
            "replaced; move or delete it, or choose another folder"
        ) from None
    files = {folder / name: digest for name, digest in listed.items()}
    present = [path for path in files if os.path.lexists(path)]
    for path in present:
        inside = path.is_relative_to(folder) and path.resolve() == path
        if not (inside and path.is_file() and _digest(path) == files[path]):
            raise UserError(
                f"{path} has changed since dyt wrote it, so it is never replaced; move or delete "
                "it, or choose another folder"
            )
    return present


def require_no_clash(old: Path, new: Path, written: list[Path]) -> None:
    """Raises if something of the user's in `old` stands where `new` has a file or a folder."""
    for path in new.rglob("*"):
        theirs = old / path.relative_to(new)
        ours = theirs in written or theirs == old / NAME
        if os.path.lexists(theirs) and not ours and not (path.is_dir() and _is_folder(theirs)):
            raise UserError(
                f"{theirs} is yours, and the new output has a file of that name; move it, and run "
                "the same command again"
            )


def retire(old: Path, new: Path) -> None:
    """Deletes the listed files of `old`, and moves all else into `new`. It can be repeated."""
    if (old / NAME).exists():
        for path in written_files(old):
            path.unlink()
            with contextlib.suppress(OSError):  # not empty yet
                path.parent.rmdir()
        (old / NAME).unlink()
    require_no_clash(new, old, [])
    _move_into(old, new)


def _move_into(source: Path, target: Path) -> None:
    for path in list(source.iterdir()):
        if (target / path.name).exists():
            _move_into(path, target / path.name)
        else:
            path.rename(target / path.name)
    source.rmdir()


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()
