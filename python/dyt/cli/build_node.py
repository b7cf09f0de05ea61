"""dyt build-node"""

from dyt.cli.exits import one_line_errors
from dyt.common.errors import UserError
from dyt.common.progress import say
from dyt.common.tables import printable


def build_node() -> None:
    """Compile the layer's autograd node in C++, which shortens each call in eager training.

    It needs a C++20 compiler and Python's headers. Later processes use the node by themselves,
    until torch or dyt is upgraded; dyt info says which one runs.
    """
    with one_line_errors():
        from dyt.ops import node

        say("Compiling, which takes about a minute")
        try:
            file = node.build()
        except (RuntimeError, ImportError) as error:
            lines = str(error).splitlines()
            cause = next(
                (line for line in lines if "error:" in line or "not found" in line), lines[0]
            )
            raise UserError(f"cannot compile the node: {cause}") from error
        print(printable(f"Wrote {file}. Delete it to go back to the node in Python."))
