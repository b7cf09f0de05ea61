"""The `dyt` command, which needs the extra `cli`."""

import sys


def main() -> None:
    try:
        from dyt.cli import app
    except ModuleNotFoundError as error:
        sys.exit(f"dyt: {error.name} is missing; the command line needs pip install 'dyt[cli]'")
    app()


if __name__ == "__main__":
    main()
