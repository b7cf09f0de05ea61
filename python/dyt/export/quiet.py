"""Silences PyTorch's exporters, and cuts their pages of error down to one line."""

from __future__ import annotations

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator

from dyt.common.errors import UserError, causes, resource_problem


@contextlib.contextmanager
def quiet_exporter() -> Iterator[None]:
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(),
            contextlib.redirect_stderr(io.StringIO()),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            warnings.simplefilter("ignore")
            yield
    except RuntimeError as error:  # The base of both exporters' errors.
        cause = str(error.__cause__ or list(causes(error))[-1]).strip().partition("\n")[0]
        problem = f"PyTorch cannot export this model: {cause[:300]}"
        raise UserError(resource_problem(error) or problem) from error
    finally:
        logging.disable(logging.NOTSET)
