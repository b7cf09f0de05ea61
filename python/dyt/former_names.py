"""The modules that pickles of earlier releases name, and where their contents are now.

Today's pickles name the modules on the right, and also dyt.layer, dyt.common.hooks,
dyt.hub.restoration and dyt.hub.state_dicts. Saved folders import dyt.hub.auto_classes. A release
that moves any of those must add it here.
"""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

FORMER_NAMES = {
    "dyt.surgery": "dyt.edits",
    "dyt.surgery.called_norms": "dyt.edits.called_norms",
    "dyt.surgery.carried": "dyt.edits.carried",
    "dyt.surgery.carrier_guard": "dyt.edits.carrier_guard",
    "dyt.surgery.embedding_scale": "dyt.edits.embedding_scale",
    "dyt.surgery.scaled_parameters": "dyt.edits.scaled_parameters",
    "dyt.surgery.scaled_tables": "dyt.edits.scaled_tables",
    "dyt.training": "dyt.scratch",
    "dyt.training.listening": "dyt.scratch.monitoring",
    "dyt.training.monitoring": "dyt.scratch.monitoring",
}


def register_former_names() -> None:
    for former, present in FORMER_NAMES.items():
        module = sys.modules.setdefault(former, ModuleType(former))
        vars(module)["__getattr__"] = functools.partial(_look_up, present)


def _look_up(module: str, name: str) -> Any:
    if name.startswith("__"):  # Tools ask every module for its `__file__`, which must load nothing.
        raise AttributeError(name)
    return getattr(importlib.import_module(module), name)
