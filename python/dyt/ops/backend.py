"""dyt.backend"""

from dyt._core import layer


def backend() -> str:
    """Names the CPU kernels in use, which are chosen for the processor at run time.

    Returns:
        The vector library and the instruction set, such as "highway-avx2" or "portable-neon".

    Examples:
        >>> import dyt
        >>> dyt.backend().startswith(("highway-", "portable-"))
        True
    """
    return layer.backend()
