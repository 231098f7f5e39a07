"""Samples to sequences, through the model's own chat template, tokenizer and processor."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from stillhouse.data.images import DECODING_VERSION
from stillhouse.data.sample import Image, Sample, Text, Turn
from stillhouse.digests import digest
from stillhouse.errors import RowError
from stillhouse.models.chat import Message
from stillhouse.models.family import Family
from stillhouse.models.sequence import Indices, Sequence, Slots
from stillhouse.models.tokens import Tokens

RENDERING_VERSION = 1
"""Raise it when the same sample would give other tokens."""

_MAX_CHARACTERS_PER_TOKEN = 100
_CONTEXT_WHERE_UNSTATED = 1 << 17
_Spans = list[tuple[int, int]]


@dataclass(frozen=True)
class _Expansion:
    """A picture's text, in which one image token stands for each run of them."""

    spelt: str
    runs: list[int]


class Renderer:
    def __init__(self, family: Family) -> None:
        self.family, self._tokens = family, Tokens(family.tokenizer)
        self.context_length: int = getattr(family.text_config, "max_position_embeddings", _CONTEXT_WHERE_UNSTATED)
        self.vocabulary = self._tokens.vocabulary
        self.vocabulary_size = max(self.vocabulary.values()) + 1
        """Without the rows that only pad the head."""
        self.fingerprint = digest(
            RENDERING_VERSION, DECODING_VERSION, self._tokens.definition, family.chat.template, family.image_settings()
        )
        self._shortened = lru_cache(256)(self._shorten)

    def render(self, sample: Sample, max_length: int | None = None) -> Sequence:
        """The targets are each assistant turn's text and end token. Nothing is ever cut off."""
        family, limit = self.family, min(max_length or self.context_length, self.context_length)
        messages, expansions = self._read(sample, limit)
        text, spans, ids, ends = self._encode(family.chat.text(messages), expansions)

        # The turns' places follow from the prompts that generation would be given.
        supervised = np.zeros(len(ids), bool)
        start = stop = 0
        for number, turn in enumerate(sample.turns):
            if turn.role == "assistant" and not turn.is_context:
                prompt, before = self._spell(family.chat.text(messages[:number], True), expansions)
                inside = spans[len(before) :][: sum(isinstance(part, Image) for part in turn.parts)]
                start, last = ends.searchsorted([len(prompt), inside[-1][1] if inside else len(prompt)], side="right")
                closing = np.flatnonzero(ids[last:] == family.end_token)
                if not text.startswith(prompt) or not closing.size:
                    raise RowError("The model's chat template does not mark off the assistant's turns.")
                stop = last + int(closing[0]) + 1
                supervised[start:stop] = True
                if inside:  # Neither a picture nor what the template puts around it is a target.
                    supervised[start : stop - 1] = ~np.isin(ids[start : stop - 1], self._tokens.special)
                    for first, after in inside:
                        supervised &= (np.roll(ends, 1) < first) | (ends > after)
        supervised[stop:] = ids[stop:].tolist() == [family.tokenizer.eos_token_id]

        answer = np.zeros(len(ids), bool)
        answer[start : stop - 1] = True
        if span := _last_answer(text, int(ends[start - 1]), int(ends[stop - 1])):
            answer &= (ends > span[0]) & (np.roll(ends, 1) < span[1])

        ids, places, slots = self._widen(ids, sample, expansions, limit)
        return Sequence(ids, places[supervised] - 1, answer[supervised], int(places[start]), slots)

    def render_prompt(self, turn: Turn, every_position: bool, max_length: int | None = None) -> Sequence:
        """A turn and the opening of the reply, read at the last position or at all. It has no targets."""
        sample, limit = Sample((turn,)), min(max_length or self.context_length, self.context_length)
        messages, expansions = self._read(sample, limit)
        _, _, ids, _ = self._encode(self.family.chat.text(messages, True), expansions)
        ids, _, slots = self._widen(ids, sample, expansions, limit)
        scored = np.arange(0 if every_position else len(ids) - 1, len(ids))
        return Sequence(np.append(ids, self.family.end_token), scored, np.zeros(0, bool), len(ids), slots)

    def decode(self, ids: Iterable[int], special_tokens: bool = False) -> str:
        return self._tokens.decode(ids, special_tokens)

    def _read(self, sample: Sample, limit: int) -> tuple[list[Message], list[_Expansion]]:
        characters = sum(len(turn.text) for turn in sample.turns)
        if characters > limit * _MAX_CHARACTERS_PER_TOKEN or len(sample.turns) > limit // 2:
            raise self._too_long(f"{characters:,} characters in {len(sample.turns):,} turns", limit)
        if sample.pictures and not self.family.marker:
            raise RowError("The row has a picture, and the model reads only text.")
        messages = [self._message(turn) for turn in sample.turns]
        return messages, [self._shortened(self.family.expand(picture)) for picture in sample.pictures]

    def _encode(self, templated: str, expansions: list[_Expansion]) -> tuple[str, _Spans, Indices, Indices]:
        """The text and its pictures' places in it; the tokens and the character at which each ends."""
        text, spans = self._spell(templated, expansions)
        ids, ends = self._tokens.encode(text, self.family.chat.first_tokens)
        runs = sum(len(each.runs) for each in expansions)
        if len(spans) != len(expansions) or (ids == self.family.image_token).sum() != runs:
            raise RowError("The model's chat template leaves out an image of this row.")
        return text, spans, ids, ends

    def _widen(
        self, ids: Indices, sample: Sample, expansions: list[_Expansion], limit: int
    ) -> tuple[Indices, Indices, tuple[Slots, ...]]:
        """Each image token becomes its run. Also returns where each of the given tokens then starts."""
        is_image, widths = ids == self.family.image_token, np.ones(len(ids), np.int64)
        widths[is_image] = [run for expansion in expansions for run in expansion.runs]
        if widths.sum() > limit:
            raise self._too_long(f"{widths.sum():,} tokens", limit)
        counts = np.cumsum([sum(expansion.runs) for expansion in expansions], dtype=np.int64)
        filled: list[Indices] = np.split(np.flatnonzero(is_image.repeat(widths)), counts)
        return ids.repeat(widths), widths.cumsum() - widths, tuple(map(Slots, sample.pictures, filled))

    def _too_long(self, size: str, limit: int) -> RowError:
        if limit < self.context_length:
            return RowError(f"The row has {size}, but data.max_length is {limit:,}. Raise it, or shorten the row.")
        return RowError(
            f"The row has {size}, but the model reads at most {limit:,} tokens. Shorten it, or spend fewer "
            "tokens on images through model.processor."
        )

    def _message(self, turn: Turn) -> Message:
        content: list[dict[str, str]] = []
        for part in turn.parts:
            if not isinstance(part, Text):
                content.append({"type": "image"})
            elif content and content[-1]["type"] == "text":  # Joined first: two halves might spell a token.
                content[-1]["text"] += part.text
            else:
                content.append({"type": "text", "text": part.text})
        for item in content:
            if "text" in item:
                item["text"] = self._tokens.escape(item["text"])
        return {"role": turn.role, "content": content}

    def _shorten(self, expansion: str) -> _Expansion:
        token = self.decode([self.family.image_token or 0], special_tokens=True)
        run = re.compile(f"(?:{re.escape(token)})+")
        lengths = [len(found) // len(token) for found in run.findall(expansion)]
        return _Expansion(self._tokens.spell(run.sub(lambda _: token, expansion)), lengths)

    def _spell(self, templated: str, expansions: list[_Expansion]) -> tuple[str, _Spans]:
        """With its markers expanded, and where each picture then lies."""
        marker = self.family.marker
        text, *rest = map(self._tokens.spell, templated.split(marker, len(expansions)) if marker else [templated])
        spans = []
        for expansion, following in zip(expansions, rest, strict=False):
            spans.append((len(text), len(text) + len(expansion.spelt)))
            text += expansion.spelt + following
        return text, spans


def _last_answer(text: str, start: int, stop: int) -> tuple[int, int] | None:
    closing = text.rfind("</answer>", start, stop)
    opening = text.rfind("<answer>", start, max(closing, 0))
    return (opening + len("<answer>"), closing) if opening >= 0 else None
