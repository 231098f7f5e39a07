"""Whether an output gives the reference's answer. docs/evaluation.md states the rules."""

import re
from decimal import Decimal

_LEAD_IN = re.compile(r"^(?:(?:the )?(?:final |correct )?answer(?: is\b:?| ?:)) ?")
_NUMBER = re.compile(r"([-+]?)[$€£]?(?!0\d)((?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)(e[-+]?\d{1,3})? ?%?")
_CHOICE = re.compile(r"(?:option )?(?:\(([a-j])\)[.:]?(?: .*)?|([a-j])(?:[.):](?: .*)?)?)")
_HEDGE = re.compile(r" (?:(?:or|and|/) \(?[a-j](?:[.)]|$)|\([a-j]\)|[a-j]\))")
_OPTION = re.compile(r"(?:^|\s)\(?([A-J])[.):] +")


def extract(text: str, tagged: bool) -> str | None:
    """The answer in an output, normalised, or None if there is none. With `tagged`, it must be in tags."""
    lower = text.casefold()
    closing = lower.rfind("</answer>")
    opening = lower.rfind("<answer>", 0, max(closing, 0))
    if opening >= 0:
        lower = lower[opening + len("<answer>") : closing]
    elif tagged or "<answer>" in lower:
        return None
    return _normalise(lower) or None


def grade(output: str, reference: str, question: str, tolerance: float) -> tuple[str | None, bool]:
    """The output's answer, and whether it is right. An output without an answer is wrong."""
    in_tags = extract(reference, tagged=True)
    expected = in_tags or _normalise(reference)
    answer = extract(output, tagged=in_tags is not None)
    if answer is None:
        return None, False
    if answer == expected:
        return answer, True

    options = _options(question)
    letter = _letter(expected, options)
    # Without listed options only a bare letter is a choice: "E. coli" is not option E.
    if letter and (letter in options or len(expected.strip("()")) == 1):
        return answer, _letter(answer, options) == letter
    given, wanted = _number(answer), _number(expected)
    if given is None or wanted is None:
        return answer, False
    return answer, abs(given - wanted) <= Decimal(str(tolerance)) * abs(wanted)


def _normalise(text: str) -> str:
    text = _LEAD_IN.sub("", " ".join(text.casefold().replace("**", "").split()))
    return text.lstrip('"“`').rstrip(' .!?,;:。"”`') or text


def _options(question: str) -> dict[str, str]:
    """Lettered options in the question, if it lists at least A and B."""
    _, *pieces = _OPTION.split(question)
    texts = (_normalise(text.partition("\n")[0]) for text in pieces[1::2])
    options = dict(zip(map(str.lower, pieces[::2]), texts, strict=True))
    return options if {"a", "b"} <= options.keys() else {}


def _letter(answer: str, options: dict[str, str]) -> str | None:
    if match := _CHOICE.fullmatch(answer):
        return None if _HEDGE.search(answer) else match[1] or match[2]
    return next((letter for letter, text in options.items() if text == answer), None)


def _number(text: str) -> Decimal | None:
    match = _NUMBER.fullmatch(text.replace("\N{MINUS SIGN}", "-"))
    return Decimal(match[1] + match[2].replace(",", "") + (match[3] or "")) if match else None
