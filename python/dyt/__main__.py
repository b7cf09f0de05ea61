"""The `dyt` command, which needs the extra `cli`."""

import gc
import os
import sys

from dyt.common.errors import install_advice


def main() -> None:
    # Some models, such as Mamba, would fetch a kernel from the Hub as they are built.
    os.environ.setdefault("USE_HUB_KERNELS", "0")
    # Large tensors in huge pages: touching them a small page at a time took a tenth of a run.
    # The benchmark times the layers as a user's own program would run them.
    if sys.argv[1:2] != ["bench"]:
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Importing torch and transformers sets off full collections, which find nothing to free.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    try:
        from dyt.cli import app
    except ModuleNotFoundError as error:
        sys.exit(f"dyt: {error.name} is missing; for the command line, {install_advice('cli')}")
    app()


if __name__ == "__main__":
    main()
