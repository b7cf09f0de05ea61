"""The references have every public name, parameter, command and flag, and no other."""

import inspect
import pkgutil
import re

import pytest
import typer
from docs.pages import PAGES, ROOT, code_spans, page_name, sections

import dyt
from dyt.cli import app

COMMANDS = typer.main.get_command(app).commands


def public(module):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from public(value)
        else:
            yield f"{module.__name__}.{name}"


# These are public, though `import dyt` leaves them out.
SUBPACKAGES = [info.name for info in pkgutil.iter_modules(dyt.__path__) if info.name == "onnx"]
MODULES = [dyt, *(pkgutil.resolve_name(f"dyt.{name}") for name in SUBPACKAGES)]
NAMES = list(dict.fromkeys(name for module in MODULES for name in public(module)))


def signature(name, function):
    """As the reference writes it: with no annotations, no self, and double quotes."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return name + str(inspect.Signature(parameters)).replace("'", '"')


def section_on(name, page):
    found = [text for title, text in sections(ROOT / "docs" / page) if name in title.split(", ")]
    assert len(found) == 1, f"docs/{page} needs one heading for {name}"
    return found[0]


def words_in_code(text):
    prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    return set(re.findall(r"[\w-]+", " ".join(re.findall(r"`([^`]+)`", prose))))


def flags(command):
    return {flag for option in command.params for flag in option.opts if flag.startswith("-")}


@pytest.mark.parametrize("name", NAMES)
def test_the_python_reference_has_the_signature_and_explains_each_parameter(name):
    value, text = pkgutil.resolve_name(name), section_on(name, "reference/python.md")
    if not (inspect.isfunction(value) or inspect.isclass(value)):
        return
    assert signature(name, value) in " ".join(text.split())
    assert set(inspect.signature(value).parameters) - words_in_code(text) == set()
    members = vars(value).items() if inspect.isclass(value) else ()
    for method, function in members:
        is_own = inspect.isfunction(function) and not hasattr(value.__base__, method)
        if is_own and not method.startswith("_"):
            assert signature(method, function) in text


@pytest.mark.parametrize("name", COMMANDS)
def test_the_command_line_reference_has_each_flag_and_no_other(name):
    words = words_in_code(section_on(f"dyt {name}", "reference/command-line.md"))
    assert {word for word in words if word.startswith("-")} == flags(COMMANDS[name])


def test_the_command_line_reference_has_each_environment_variable():
    sources = "".join(file.read_text("utf-8") for file in (ROOT / "python/dyt").rglob("*.py"))
    variables = set(re.findall(r"environ\b.{1,6}\"(DYT_\w+)", sources))
    assert variables
    assert (
        variables - words_in_code((ROOT / "docs/reference/command-line.md").read_text("utf-8"))
        == set()
    )


def test_the_c_reference_has_each_function():
    headers = [file for file in (ROOT / "include/dyt").glob("*.h") if file.name != "cuda.h"]
    declarations = "".join(file.read_text("utf-8") for file in headers)
    functions = set(re.findall(r"^DYT_API [^(]*?(\w+)\(", declarations, re.MULTILINE))
    assert "dyt_forward" in functions
    assert (
        functions - words_in_code((ROOT / "docs/guides/use-from-cpp.md").read_text("utf-8"))
        == set()
    )


def test_the_manual_has_each_cmake_option():
    files = [ROOT / "CMakeLists.txt", *ROOT.glob("bindings/*/CMakeLists.txt")]
    build = "".join(file.read_text() for file in files)
    options = set(re.findall(r"^option\((DYT_\w+)", build, re.MULTILINE))
    options |= set(re.findall(r"^set\((DYT_\w+) .*CACHE STRING", build, re.MULTILINE))
    assert "DYT_HIGHWAY" in options
    assert options - {span for page in PAGES for span in code_spans(page)} == set()


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_names_commands_and_flags_in_the_text_exist(page):
    for span in code_spans(page):
        if name := re.match(r"dyt(\.(?!(h|hpp|lock|pc)\b)\w+)+", span):
            pkgutil.resolve_name(name[0])
        elif words := re.match(r"dyt ([a-z]+)(.*)", span):
            assert words[1] in COMMANDS, span
            used = set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", words[2]))
            assert used <= {"--help", *flags(COMMANDS[words[1]])}, span
