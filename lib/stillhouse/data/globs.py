"""Globs over the names in a store."""

import re

_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


def split_glob(pattern: str) -> tuple[str, str]:
    """The file or folder in which all of a glob's matches lie, and the glob from there on."""
    fixed, *wild = re.split(r"/(?=[^/]*[*?])", pattern, maxsplit=1)
    return fixed or "/", wild[0] if wild else "**"


def glob_pattern(wild: str) -> re.Pattern[str]:
    """A folder that matches takes in all that is below it."""
    pieces = re.split(r"(\*\*/|\*\*|\*|\?)", wild)
    return re.compile("".join(_WILDCARDS.get(piece, re.escape(piece)) for piece in pieces) + "(?:/.*)?")
