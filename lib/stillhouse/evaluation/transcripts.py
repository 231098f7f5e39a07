"""Word errors, without regard to case and punctuation."""

import re
import unicodedata

from rapidfuzz.distance import Levenshtein


def word_errors(output: str, reference: str) -> tuple[int, int]:
    """The words to replace, add or remove, and those of the reference."""
    expected = _words(reference)
    return Levenshtein.distance(_words(output), expected), len(expected)


def _words(text: str) -> list[str]:
    text = re.sub("['\N{RIGHT SINGLE QUOTATION MARK}]", "", unicodedata.normalize("NFKC", text).casefold())
    return "".join(" " if unicodedata.category(each).startswith("P") else each for each in text).split()
