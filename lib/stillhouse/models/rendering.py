"""Samples to sequences, through the model's own chat template, tokenizer and processor."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby

import numpy as np

from stillhouse.data.audio import Clip
from stillhouse.data.images import DECODING_VERSION, Picture
from stillhouse.data.sample import Audio, Image, Part, Sample, Text, Turn
from stillhouse.digests import digest
from stillhouse.errors import RowError
from stillhouse.models.chat import Message
from stillhouse.models.family import Family
from stillhouse.models.sequence import Indices, Sequence, Slots
from stillhouse.models.tokens import SLOT, SLOT_ID, Tokens

RENDERING_VERSION = 1
"""Raise it when the same sample would give other tokens."""

_MAX_CHARACTERS_PER_TOKEN = 100
_CONTEXT_WHERE_UNSTATED = 1 << 17
_Spans = list[tuple[int, int]]


@dataclass(frozen=True)
class _Expansion:
    """A picture's or a clip's text, in which one slot's token stands for each run of them."""

    marker: str
    token: int
    spelt: str
    runs: list[int]


class Renderer:
    def __init__(self, family: Family, skips_audio: bool = False) -> None:
        self.family, self._tokens, self._skips_audio = family, Tokens(family.tokenizer), skips_audio
        self.context_length: int = getattr(family.text_config, "max_position_embeddings", _CONTEXT_WHERE_UNSTATED)
        self.vocabulary = self._tokens.vocabulary
        self.vocabulary_size = max(self.vocabulary.values()) + 1
        """Without the rows that only pad the head."""
        self.fingerprint = digest(
            *(RENDERING_VERSION, DECODING_VERSION, self._tokens.definition, family.chat.template),
            family.image_settings(),
            *(addition.settings() for addition in family.additions),
        )
        tokens = [token for token in (family.image_token, family.ears and family.ears.token) if isinstance(token, int)]
        self.slot_names = {token: "<audio>" if token == SLOT_ID else self.decode([token], True) for token in tokens}
        self._shortened = lru_cache(256)(self._shorten)

    def render(self, sample: Sample, max_length: int | None = None) -> Sequence:
        """The targets are each assistant turn's text and end token. Nothing is ever cut off."""
        family, limit = self.family, min(max_length or self.context_length, self.context_length)
        sample = sample.unheard() if self._skips_audio else sample
        messages, expansions = self._read(sample, limit)
        text, spans, ids, ends = self._encode(family.chat.text(messages), expansions)

        # The turns' places follow from the prompts that generation would be given.
        supervised = np.zeros(len(ids), bool)
        start = stop = 0
        for number, turn in enumerate(sample.turns):
            if turn.role == "assistant" and not turn.is_context:
                prompt, before = self._spell(family.chat.text(messages[:number], True), expansions)
                inside = spans[len(before) :][: sum(isinstance(part, Image) for part in turn.parts)]
                marks = [len(prompt), inside[-1][1] if inside else len(prompt)]
                start, last = ends.searchsorted(marks, side="right").tolist()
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

        ids, places, seen, heard = self._widen(ids, sample, expansions, limit)
        return Sequence(ids, places[supervised] - 1, answer[supervised], int(places[start]), seen, heard)

    def render_prompt(self, turn: Turn, every_position: bool, max_length: int | None = None) -> Sequence:
        """A turn and the opening of the reply, read at the last position or at all. It has no targets."""
        sample, limit = Sample((turn,)), min(max_length or self.context_length, self.context_length)
        messages, expansions = self._read(sample, limit)
        _, _, ids, _ = self._encode(self.family.chat.text(messages, True), expansions)
        ids, _, seen, heard = self._widen(ids, sample, expansions, limit)
        scored = np.arange(0 if every_position else len(ids) - 1, len(ids))
        return Sequence(np.append(ids, self.family.end_token), scored, np.zeros(0, bool), len(ids), seen, heard)

    def decode(self, ids: Iterable[int], special_tokens: bool = False) -> str:
        return self._tokens.decode(ids, special_tokens)

    def _read(self, sample: Sample, limit: int) -> tuple[list[Message], list[_Expansion]]:
        characters = sum(len(turn.text) for turn in sample.turns)
        if characters > limit * _MAX_CHARACTERS_PER_TOKEN or len(sample.turns) > limit // 2:
            raise self._too_long(f"{characters:,} characters in {len(sample.turns):,} turns", limit)
        family, ears = self.family, self.family.ears
        if sample.pictures and not family.marker:
            raise RowError("The row has a picture, and the model reads only text.")
        if sample.clips and not ears:
            raise RowError(
                "The row has audio, and the model has no ears. Add model.audio: {encoder: openai/whisper-tiny}, "
                "or set data.track to vision_only to do without the audio."
            )
        expansions = [self._shortened(family.marker, family.image_token, family.expand(p)) for p in sample.pictures]
        expansions += [self._shortened(ears.marker, ears.token, ears.expand(clip)) for clip in sample.clips if ears]
        return [self._message(turn) for turn in sample.turns], expansions

    def _encode(self, templated: str, expansions: list[_Expansion]) -> tuple[str, _Spans, Indices, Indices]:
        """The text and its media's places in it; the tokens and the character at which each ends."""
        text, spans = self._spell(templated, expansions)
        ids, ends = self._tokens.encode(text, self.family.chat.first_tokens)
        runs = sum(len(each.runs) for each in expansions)
        if len(spans) != len(expansions) or np.isin(ids, list(self.slot_names)).sum() != runs:
            raise RowError("The model's chat template leaves out an image or a clip of this row.")
        return text, spans, ids, ends

    def _widen(
        self, ids: Indices, sample: Sample, expansions: list[_Expansion], limit: int
    ) -> tuple[Indices, Indices, tuple[Slots[Picture], ...], tuple[Slots[Clip], ...]]:
        """Each slot's token becomes its run. Also returns where each of the given tokens then starts."""
        widths, pictures = np.ones(len(ids), np.int64), sample.pictures
        kinds = expansions[: len(pictures)], expansions[len(pictures) :]
        for kind in filter(None, kinds):
            widths[ids == kind[0].token] = [run for expansion in kind for run in expansion.runs]
        if widths.sum() > limit:
            raise self._too_long(f"{widths.sum():,} tokens", limit)
        ids = ids.repeat(widths)

        def filled(kind: list[_Expansion]) -> list[Indices]:
            counts = np.cumsum([sum(expansion.runs) for expansion in kind])
            return np.split(np.flatnonzero(ids == kind[0].token), counts) if kind else []

        seen, heard = tuple(map(Slots, pictures, filled(kinds[0]))), tuple(map(Slots, sample.clips, filled(kinds[1])))
        return ids, widths.cumsum() - widths, seen, heard

    def _too_long(self, size: str, limit: int) -> RowError:
        if limit < self.context_length:
            return RowError(f"The row has {size}, but data.max_length is {limit:,}. Raise it, or shorten the row.")
        return RowError(
            f"The row has {size}, but the model reads at most {limit:,} tokens. Shorten it, or spend fewer "
            "tokens on images through model.processor."
        )

    def _message(self, turn: Turn) -> Message:
        content: list[dict[str, str]] = []
        for item in map(self._item, turn.parts):
            if content and content[-1]["type"] == item["type"] == "text":  # Joined first: halves might spell a token.
                content[-1]["text"] += item["text"]
            else:
                content.append(item)
        for item in content:
            if "text" in item:
                item["text"] = self._tokens.escape(item["text"])
        return {"role": turn.role, "content": content}

    def _item(self, part: Part) -> dict[str, str]:
        if isinstance(part, Audio) and self.family.ears:
            return self.family.ears.part()
        return {"type": "text", "text": part.text} if isinstance(part, Text) else {"type": "image"}

    def _shorten(self, marker: str, token: int, expansion: str) -> _Expansion:
        name = SLOT if token == SLOT_ID else self.slot_names[token]
        run = re.compile(f"(?:{re.escape(name)})+")
        lengths = [len(found) // len(name) for found in run.findall(expansion)]
        return _Expansion(marker, token, self._tokens.spell(run.sub(lambda _: name, expansion)), lengths)

    def _spell(self, templated: str, expansions: list[_Expansion]) -> tuple[str, _Spans]:
        """With its markers expanded, and where each picture or clip then lies. A template may reorder the kinds."""
        left = {marker: iter(list(kind)) for marker, kind in groupby(expansions, lambda each: each.marker)}
        first, *rest = re.split(f"({'|'.join(map(re.escape, left))})", templated) if left else [templated]
        text, spans = self._tokens.spell(first), []
        for marker, following in zip(rest[::2], rest[1::2], strict=True):
            if expansion := next(left[marker], None):
                spans.append((len(text), len(text) + len(expansion.spelt)))
            text += (expansion.spelt if expansion else self._tokens.spell(marker)) + self._tokens.spell(following)
        return text, spans


def _last_answer(text: str, start: int, stop: int) -> tuple[int, int] | None:
    closing = text.rfind("</answer>", start, stop)
    opening = text.rfind("<answer>", start, max(closing, 0))
    return (opening + len("<answer>"), closing) if opening >= 0 else None
