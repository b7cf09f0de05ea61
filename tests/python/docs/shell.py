"""Runs an `sh` block. Starting Python takes seconds, so dyt and scripts run in this process."""

import itertools
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from docs import stand_ins
from docs.pages import ROOT, commands
from torch.distributed.run import get_args_parser
from trained_models import command as dyt_command

_OURS = re.compile(r"(dyt|torchrun|python \S+\.py)( [^|&;<>$`]*)?$")
_LEFT_TO_CI = re.compile(r"(pip|make)\b")


def run(*words):
    result = subprocess.run(words, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, f"{shlex.join(map(str, words))}\n{result.stdout}{result.stderr}"
    return result.stdout


def make_recipe(*arguments):
    """What make would run, once the environment is set up."""
    return run(
        "make", "--no-print-directory", "-n", "-C", ROOT, "-o", ".venv/dyt.stamp", *arguments
    )


def run_block(text):
    for needs_no_bash, group in itertools.groupby(_lines(text), _needs_no_bash):
        if needs_no_bash:
            for line in group:
                _run_command(*commands(line))
        else:
            script = "\n".join(['dyt() { python -m dyt "$@"; }', *group])
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
                print(run("bash", "-euo", "pipefail", "-c", script))


def _lines(text):
    return text.replace("\\\n", " ").splitlines()


def _needs_no_bash(line):
    return any(
        _OURS.match(command) or _LEFT_TO_CI.match(command) or stand_ins.reason_not_run(command)
        for command in commands(line)
    )


def _run_command(command):
    if stand_ins.reason_not_run(command):
        _check_without_running(shlex.split(command))
    elif command == "make demo":  # Its set-up is that of `make test`.
        for line in commands(make_recipe("demo")):
            _run_command(line.removeprefix(".venv/bin/").partition(" || ")[0])
    elif _LEFT_TO_CI.match(command):
        scripts = [path.read_text() for path in (ROOT / ".ci").iterdir() if path.is_file()]
        assert command in commands("\n".join(scripts)), (
            f"no script in .ci runs `{command}`; add it to one, or to NOT_RUN in stand_ins.py"
        )
    else:
        program, *arguments = words = stand_ins.smaller(shlex.split(command))
        print("$", shlex.join(words))
        threads = torch.get_num_threads()
        try:
            with pytest.MonkeyPatch.context() as patch:
                {"dyt": _dyt, "python": _script, "torchrun": _one_rank}[program](patch, *arguments)
        finally:
            torch.set_num_threads(threads)


def _check_without_running(words):
    program, *arguments = words
    if program == "make":
        make_recipe(*arguments)
        return
    mode = os.X_OK
    if program == "python":
        (program, *arguments), mode = arguments, os.R_OK
    assert os.access(ROOT / program, mode), f"{program} cannot be run"
    known = "".join(file.read_text() for file in (ROOT / program).parent.glob("*.*"))
    options = arguments if program.startswith("tools") else [a for a in arguments if a[0] == "-"]
    assert set(options) <= set(re.findall(r"[\w-]+", known)), f"{program} lacks {arguments}"


def _dyt(patch, *arguments):
    if arguments[:1] == ("bench",):
        stand_ins.shrink_benchmarks(patch)
    result = dyt_command(*arguments)
    print(result.output)
    # A tiny stand-in, distilled for a moment, may well be poor.
    assert result.exit_code in (0, 3), f"{result.output}{result.exception!r}"


def _script(patch, path, *arguments):
    folder = Path(path).resolve().parent
    patch.setattr(sys, "argv", [path, *arguments])
    patch.setattr(sys, "path", [str(folder), *sys.path])
    # Another test may have imported the script's neighbours from the checkout, or will.
    neighbours = [file.stem for file in folder.glob("*.py")]
    for name in neighbours:
        patch.delitem(sys.modules, name, raising=False)
    try:
        runpy.run_path(str(Path(path).resolve()), run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise AssertionError(f"{path} ended with: {stop.code}") from None
    finally:
        for name in neighbours:
            sys.modules.pop(name, None)


def _one_rank(patch, *arguments):
    """torchrun reads the options. test_distributed.py runs the same script on two real ranks."""
    launch = get_args_parser().parse_args(arguments)
    settings = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "LOCAL_WORLD_SIZE": 1}
    settings |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}
    settings["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    for name, value in settings.items():
        patch.setenv(name, str(value))
    patch.setattr(sys, "excepthook", sys.excepthook)  # A process group puts in its own.
    _script(patch, launch.training_script, *launch.training_script_args)
