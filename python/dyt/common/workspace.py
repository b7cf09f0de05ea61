"""An output folder that appears whole or not at all, and the unfinished work beside it.

A manifest lists what a command wrote into the folder, so that a later run deletes nothing else.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import filelock

from dyt.common.errors import UserError
from dyt.common.files import flush, replacing

VERSION = 3
DISTILLATION, SAMPLES = "distillation.safetensors", "samples.safetensors"
FITTED, REGRESSIONS = "fitted", "regressions"  # folders: the calibrated model, and the way to it
_SETTINGS, _LOCK = "settings.json", "dyt.lock"
MANIFEST = ".dyt-files.json"
_MANIFEST_VERSION = 1
_BLOCK_BYTES = 2**20


class Workspace:
    """`NAME.partial`, beside the output `NAME`. Use it as a context manager.

    `marker` is a file that every output of this command has. `overwrite` replaces only folders
    with one, and in them only the files that the command wrote. Only a command that `resumes`
    may touch unfinished work.
    """

    def __init__(
        self,
        output: Path,
        *,
        marker: str,
        overwrite: bool,
        resumes: bool = False,
        inputs: Sequence[Path | None] = (),
    ) -> None:
        self.output = output.expanduser().resolve()
        self._marker, self._overwrite, self._resumes = marker, overwrite, resumes
        for path in (Path.cwd(), *filter(None, inputs)):
            if path.exists() and path.resolve().is_relative_to(self.output):
                raise UserError(f"{output} holds {path}, which is in use; choose another folder")
        self.folder = self.output.with_name(self.output.name + ".partial").resolve()
        self.result = self.folder / "result"
        self._replaced = self.folder / "replaced"
        self._lock = filelock.FileLock(self.folder / _LOCK)

    def __enter__(self) -> Workspace:
        self._check_output()
        names = {path.name for path in self.folder.iterdir()} if self.folder.exists() else set()
        if names and _LOCK not in names and not self._holds_a_run():
            raise UserError(f"{self.folder} is in the way; move it, or choose another output")
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(f"another run is writing {self.output}") from None
        try:
            if (self.folder / _SETTINGS).exists() and not self._resumes:
                raise UserError(
                    f"{self.folder} holds an unfinished dyt convert; finish that, or choose "
                    "another output"
                )
            if self._replaced.exists():  # killed while publishing
                self._settle()
                self._check_output()
            shutil.rmtree(self.result, ignore_errors=True)
            self.result.mkdir()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.result, ignore_errors=True)
        (self.folder / _LOCK).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # It holds work to resume, or files of the user's.
            self.folder.rmdir()
        self._lock.release()

    def _holds_a_run(self) -> bool:
        with contextlib.suppress(OSError, ValueError, TypeError):
            return "dyt" in dict(json.loads((self.folder / _SETTINGS).read_bytes()))
        return False

    def _check_output(self) -> list[Path]:
        """The files of an earlier output, which this run will replace."""
        if self.output.exists() and not self.output.is_dir():
            raise UserError(f"{self.output} is a file; the output must be a folder")
        if not self.output.exists() or not any(self.output.iterdir()):
            return []
        if not (self.output / self._marker).is_file():
            raise UserError(
                f"{self.output} exists and was not written by this command, so it is never "
                "replaced; choose another folder"
            )
        if not self._overwrite:
            raise UserError(f"{self.output} exists; pass --overwrite, or choose another folder")
        return _written_files(self.output)

    def require_space(self, size: int) -> None:
        used = sum(path.stat().st_size for path in self.folder.rglob("*"))
        free = shutil.disk_usage(self.folder).free
        if size - used > free:
            raise UserError(
                f"the disk is too full: {self.output} needs {size / 1e6:,.0f} MB while it is "
                f"made, and {free / 1e6:,.0f} MB are free"
            )

    def claim(self, settings: dict[str, Any]) -> None:
        """Keeps the unfinished work of a run with the same settings. Others' go only if asked."""
        settings = {"version": VERSION, **settings}
        saved = self._saved_settings()
        # A damaged picture may have been taken out of the data since.
        if saved and settings.get("data") and set(settings["data"]) <= set(saved.get("data") or ()):
            settings["data"] = saved["data"]
        if saved is not None and saved != settings:
            newer = saved.get("version") != VERSION
            changed = next(
                key for key in {**saved, **settings} if saved.get(key) != settings.get(key)
            )
            if not self._overwrite:
                raise UserError(
                    f"{self.folder} holds an unfinished run "
                    + ("of another version of dyt" if newer else f"with different {changed}")
                    + "; repeat that command to resume it, or pass --overwrite to discard it"
                )
        if saved != settings:
            self._discard_work()
            with self.writing(_SETTINGS) as path:
                path.write_text(json.dumps(settings), "utf-8")

    def _discard_work(self) -> None:
        for name in (FITTED, REGRESSIONS):
            shutil.rmtree(self.folder / name, ignore_errors=True)
        for name in (DISTILLATION, SAMPLES, _SETTINGS):
            (self.folder / name).unlink(missing_ok=True)

    def _saved_settings(self) -> dict[str, Any] | None:
        try:
            return dict(json.loads((self.folder / _SETTINGS).read_bytes()))
        except FileNotFoundError:
            return None
        except (ValueError, TypeError):
            raise self.damaged(_SETTINGS) from None

    def damaged(self, name: str) -> UserError:
        return UserError(f"{self.folder / name} is damaged; delete {self.folder} to start again")

    def writing(self, name: str) -> contextlib.AbstractContextManager[Path]:
        return replacing(self.folder / name, self.result)  # which the next start clears

    def publish(self) -> None:
        write_manifest(self.result)
        for path in (*self.result.rglob("*"), self.result):
            flush(path)
        _require_no_clash(self.output, self.result, self._check_output())
        try:
            if self.output.exists():
                shutil.copymode(self.output, self.result)
                self.output.rename(self._replaced)
            self.result.rename(self.output)
        finally:
            if self._replaced.exists():
                self._settle()
        self._discard_work()

    def _settle(self) -> None:
        """The old output goes back, or, if the new one is in place, hands it the user's files."""
        if self.output.exists():
            _retire(self._replaced, self.output)
        else:
            self._replaced.rename(self.output)


def write_manifest(folder: Path) -> None:
    """Lists each file with its digest, and gives it the umask's mode, as safetensors does not."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    digests = {path.relative_to(folder).as_posix(): _digest(path) for path in files}
    (folder / MANIFEST).write_text(
        json.dumps({"version": _MANIFEST_VERSION, "sha256": digests}, indent=1)
    )
    for path in files:
        shutil.copymode(folder / MANIFEST, path)


def _written_files(folder: Path) -> list[Path]:
    """The listed files that are still there. Raises if the user has changed one."""
    try:
        listed = dict(json.loads((folder / MANIFEST).read_bytes())["sha256"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        raise UserError(
            f"{folder} has no readable {MANIFEST} to tell dyt's files from yours, so it is never "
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


def _require_no_clash(old: Path, new: Path, written: list[Path]) -> None:
    """Raises if something of the user's in `old` stands where `new` has a file or a folder."""
    for path in new.rglob("*"):
        theirs = old / path.relative_to(new)
        ours = theirs in written or theirs == old / MANIFEST
        if os.path.lexists(theirs) and not ours and not (path.is_dir() and _is_folder(theirs)):
            raise UserError(
                f"{theirs} is yours, and the new output has a file of that name; move it, and run "
                "the same command again"
            )


def _retire(old: Path, new: Path) -> None:
    """Deletes the listed files of `old`, and moves all else into `new`. It can be repeated."""
    if (old / MANIFEST).exists():
        for path in _written_files(old):
            path.unlink()
            with contextlib.suppress(OSError):  # not empty yet
                path.parent.rmdir()
        (old / MANIFEST).unlink()
    _require_no_clash(new, old, [])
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
