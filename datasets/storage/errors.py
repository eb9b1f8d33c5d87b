"""Failures that reach the user as one line, with no traceback."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class InputError(Exception):
    """A config, file or task that cannot be used. Exit status 2."""


class RunError(Exception):
    """Training or simulation diverged. Exit status 1."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


@contextmanager
def report_errors() -> Iterator[None]:
    try:
        yield
    except (InputError, RunError, OSError) as error:
        message = " ".join(str(error).split())
        print("error:", "".join(c if c.isprintable() else "?" for c in message), file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)
