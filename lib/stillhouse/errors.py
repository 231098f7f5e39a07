"""Failures that the user sees as one message and an exit code, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches
from textwrap import shorten


class StillhouseError(Exception):
    """The job failed for good: starting it again unchanged will not help."""

    exit_code = 1


class InputError(StillhouseError):
    """The recipe, the data, a model or a credential is wrong."""

    exit_code = 2


class RowError(InputError):
    """One row cannot be used. It counts against the failure budget."""


class MissingError(InputError):
    """A file or object does not exist."""


class GateError(StillhouseError):
    """The model did not meet the recipe's gate."""

    exit_code = 3


class InterruptionError(StillhouseError):
    """The job was cut short, and a restart continues it."""

    def __init__(self, message: str, exit_code: int = 128) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or all of them."""
    options = sorted(known)
    if close := get_close_matches(word, options, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(options)}."


def gist(error: BaseException) -> str:
    """Another library's error, on one short line."""
    return shorten(str(error), 300, placeholder="...") or type(error).__name__
