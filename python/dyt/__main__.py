"""The `dyt` command, which needs the extra `cli`."""

import os
import sys


def main() -> None:
    # Some models, such as Mamba, would fetch a kernel from the Hub as they are built.
    os.environ.setdefault("USE_HUB_KERNELS", "0")
    try:
        from dyt.cli import app
    except ModuleNotFoundError as error:
        sys.exit(f"dyt: {error.name} is missing; the command line needs pip install 'dyt[cli]'")
    app()


if __name__ == "__main__":
    main()
