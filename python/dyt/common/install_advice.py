"""How to tell a user to install dyt. The name on PyPI is not ours, so no advice may use it."""


def install_advice(*extras: str) -> str:
    """A clause for a message, such as one that names a missing package."""
    target = f"'.[{','.join(extras)}]'" if extras else "."
    return f"run pip install {target} in a clone of dyt, which is not on PyPI"
