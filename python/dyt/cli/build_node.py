"""dyt build-node"""

from dyt.cli.errors import CommandError, one_line_errors
from dyt.cli.progress import say
from dyt.common.tables import printable
from dyt.ops import node


def build_node() -> None:
    """Compile the layer's autograd node in C++, which shortens each call in eager training.

    It needs a C++20 compiler and Python's headers. Later processes use the node by themselves,
    until torch or dyt is upgraded; dyt info says which one runs.
    """
    with one_line_errors():
        say("Compiling, which takes about a minute")
        try:
            file = node.build()
        except (RuntimeError, ImportError) as error:
            lines = str(error).splitlines()
            cause = next(
                (line for line in lines if "error:" in line or "not found" in line), lines[0]
            )
            raise CommandError(f"cannot compile the node: {cause}") from error
        print(printable(f"Wrote {file}. Delete it to go back to the node in Python."))
