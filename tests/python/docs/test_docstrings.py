"""Every public name documents its arguments, result and errors, with an example that runs."""

import ast
import doctest
import inspect
import pkgutil
import textwrap

import griffe
import pytest
import trained_models
from docs.public import NAMES
from onnx_sessions import library


def sections(value):
    parsed = griffe.Docstring(inspect.getdoc(value) or "").parse("google", warnings=False)
    return {section.kind.value: section.value for section in parsed}


def own_methods(name):
    value = pkgutil.resolve_name(name)
    return [
        f"{name}.{method}"
        for method, function in (vars(value).items() if inspect.isclass(value) else ())
        if inspect.isfunction(function) and not hasattr(value.__base__, method) and method[0] != "_"
    ]


def raised_by(function):
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    calls = [node.exc for node in ast.walk(tree) if isinstance(node, ast.Raise)]
    names = {ast.unparse(call.func) for call in calls if isinstance(call, ast.Call)}
    return {name for name in names if name.endswith("Error")}


@pytest.mark.parametrize("name", [*NAMES, *(m for name in NAMES for m in own_methods(name))])
def test_the_docstring_has_each_argument_the_result_and_the_errors(name):
    value = pkgutil.resolve_name(name)
    found, signature = sections(value), inspect.signature(value)
    parameters = [parameter for parameter in signature.parameters if parameter != "self"]
    assert "text" in found
    assert [entry.name.lstrip("*") for entry in found.get("parameters", ())] == parameters
    if not inspect.isclass(value) and signature.return_annotation not in (None, "None"):
        assert "returns" in found
    errors = {str(entry.annotation) for entry in found.get("raises", ())}
    assert raised_by(value.__init__ if inspect.isclass(value) else value) <= errors
    if parameters and name in NAMES:
        assert errors, "it takes arguments, so say what a wrong one raises"


@pytest.mark.parametrize("name", NAMES)
def test_the_example_runs(name, tmp_path, monkeypatch):
    if name == "dyt.onnx.library_path":
        library()  # skips in a build without it
    if name == "dyt.convert_pretrained":  # A tiny model stands in for the one on the Hub.
        trained_models.save("llama", tmp_path / "distilbert/distilgpt2")
    monkeypatch.chdir(tmp_path)
    tests = doctest.DocTestFinder().find(pkgutil.resolve_name(name), name, globs={})
    results = [doctest.DocTestRunner(verbose=False).run(test) for test in tests]
    assert sum(result.attempted for result in results) > 0, "the docstring needs Examples"
    assert sum(result.failed for result in results) == 0
