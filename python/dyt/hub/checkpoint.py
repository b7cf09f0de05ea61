"""The files of a saved model, in a folder or on the Hub, and the keys that dyt adds to a config."""

from __future__ import annotations

import importlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from dyt.common.errors import statuses
from dyt.edits.record import Record

DOWNLOAD_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "revision",
    "subfolder",
    "token",
)
KEY = "dyt"
# Each release's notice has these words.
LOAD_IT = "so load it with dyt.from_pretrained"
ADVICE = f"dyt has changed this model's layers, {LOAD_IT}"
NOTICE_KEY = "dyt_notice"
# diffusers stops at a method of quantisation that it does not know, and prints it.
DIFFUSERS_GUARD = "quantization_config"
_DISPLACED_KEY = "dyt_own_value"  # what the model's own config had under KEY


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        package = name.partition(".")[0]
        raise ImportError(f"loading this model needs {package}: pip install {package}") from error


class Stored(NamedTuple):
    """What a weights file's header says of one tensor."""

    shape: tuple[int, ...]
    is_float32: bool = False
    file: Path | None = None


@dataclass
class Checkpoint:
    """A folder, or a name on the Hub with the options for downloading it."""

    path: str
    download: dict[str, Any] = field(default_factory=dict)
    record: Record | None = None  # from its config
    squash: str | None = None  # what the user says of weights that have no record
    # transformers takes a failed download for an absent file, and goes on with its defaults.
    needs_every_file: bool = False

    def __str__(self) -> str:
        return self.path

    def fetch(self, name: str, *, may_lack: bool = True, trust_cache: bool = True) -> Path | None:
        """The local copy of one file, or None if there is none.

        With `trust_cache`, a file that is not in the cache counts as absent in offline mode.
        """
        path = self.path
        if Path(path).is_dir():
            file = Path(path, self.download.get("subfolder") or "", name)
            return file if file.is_file() else None
        if Path(path).exists() or path.startswith((".", "/", "~")) or path.count("/") > 1:
            raise FileNotFoundError(
                f"{path} is not a folder; pass the one that save_pretrained wrote"
            )
        hub = library("huggingface_hub")
        try:
            return Path(hub.hf_hub_download(path, name, **self.download))
        except Exception as error:  # The hub client has an exception for each way to fail.
            if (
                may_lack
                and isinstance(error, hub.errors.EntryNotFoundError)
                and (
                    not self.needs_every_file
                    or 404 in statuses(error)
                    or (trust_cache and hub.is_offline_mode())
                    # An earlier 404 is on record.
                    or hub.try_to_load_from_cache(
                        path, name, revision=self.download.get("revision")
                    )
                )
            ):
                return None
            raise OSError(
                f"{path} is not a folder, and the Hub did not give it: {error}"
            ) from error

    def read(self, reader: Any) -> Any:
        """What a class such as AutoTokenizer loads from here."""
        return reader.from_pretrained(self.path, **self.download, trust_remote_code=False)

    def absent(self, name: str) -> FileNotFoundError:
        offline = "" if Path(self.path).is_dir() else ", or is not cached and out of reach"
        return FileNotFoundError(
            f"{self.path} has no {name}{offline}; pass what save_pretrained wrote"
        )

    def read_json(self, name: str) -> dict[str, Any] | None:
        if (file := self.fetch(name)) is None:
            return None
        try:
            settings = json.loads(file.read_bytes())  # as bytes, any Unicode encoding is recognised
        except ValueError as error:
            raise ValueError(f"{file} is cut short or damaged: {error}") from error
        if not isinstance(settings, dict):
            raise ValueError(f"{file} is damaged: it holds a {type(settings).__name__}")
        return settings

    def config(self) -> dict[str, Any]:
        if (settings := self.read_json("config.json")) is None:
            raise self.absent("config.json")
        return settings

    def not_converted(self) -> ValueError:
        return ValueError(
            f"{self.path} has no DyT record in its config.json, and no DyT in its weights: it is "
            "not a converted model. Load it with its own library, then use dyt.calibrate or "
            "dyt.convert"
        )

    def tensors(
        self, stem: str, variant: str | None, *, prefers_index: bool = False
    ) -> dict[str, Stored]:
        """Reads the headers of the safetensors files. The libraries would read a pickle too."""
        single = ".".join(filter(None, (stem, variant, "safetensors")))
        index_name = ".".join(filter(None, (stem, "safetensors.index", variant, "json")))
        names = [single]
        if (prefers_index or not self.fetch(single)) and (index := self.read_json(index_name)):
            places = index.get("weight_map", {})
            names = sorted(set(places.values()))
            if not names or any(Path(n).name != n or not n.endswith(".safetensors") for n in names):
                raise ValueError(
                    f"{index_name} lists {names}, but only safetensors files beside it are read"
                )
            if not self.record and not any(key.endswith(".alpha") for key in places):
                raise self.not_converted()  # before the shards are downloaded
        found = {}
        for name in names:
            if (file := self.fetch(name)) is None:
                raise self.absent(name) if self.record else self.not_converted()
            with library("safetensors").safe_open(file, "pt") as weights:
                for key in weights.keys():  # noqa: SIM118 (it is no dict)
                    view = weights.get_slice(key)
                    found[key] = Stored(tuple(view.get_shape()), view.get_dtype() == "F32", file)
        return found


def source_named(name: str, revision: str | None = None) -> Checkpoint:
    """The model that a command is given. With no `revision`, the newest."""
    return Checkpoint(name, {"revision": revision}, needs_every_file=True)


def holds_record(settings: Mapping[str, Any]) -> bool:
    """Whether a config has a record, even a damaged one. Other code uses the key `dyt` too."""
    guard = settings.get(DIFFUSERS_GUARD)
    is_guarded = has_notice(settings) or (
        isinstance(guard, dict) and LOAD_IT in str(guard.get("quant_method"))
    )
    return KEY in settings and (is_guarded or _is_record(settings[KEY]))


def has_notice(settings: Mapping[str, Any]) -> bool:
    return LOAD_IT in str(settings.get(NOTICE_KEY))


def _is_record(value: object) -> bool:
    return isinstance(value, dict) and value.keys() >= {"version", "layers", "embedding_scales"}


def put_record(settings: dict[str, Any], record: Record) -> None:
    remove_record(settings)
    if KEY in settings:
        settings[_DISPLACED_KEY] = settings[KEY]
    settings[KEY] = record.as_json()


def remove_record(settings: dict[str, Any]) -> None:
    """Removes the record from a config, and puts back any value that it displaced."""
    if _is_record(settings.get(KEY)):
        del settings[KEY]
        if _DISPLACED_KEY in settings:
            settings[KEY] = settings.pop(_DISPLACED_KEY)
