"""Samples to sequences, through the model's own chat template, tokenizer and processor."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
from jinja2 import TemplateError
from tokenizers import Tokenizer

from stillhouse.data.images import DECODING_VERSION
from stillhouse.data.sample import Sample, Text, Turn
from stillhouse.digests import digest
from stillhouse.errors import RowError
from stillhouse.models.family import Family
from stillhouse.models.sequence import Indices, Sequence, Slots

RENDERING_VERSION = 1
"""Raise it when the same sample would give other tokens."""

# Stands in for the first character of data that spells a special token. Readers refuse lone surrogates.
_ESCAPE = "\ud800"
_MAX_CHARACTERS_PER_TOKEN = 100


class Renderer:
    def __init__(self, family: Family) -> None:
        self.family = family
        self.context_length: int = family.config.get_text_config().max_position_embeddings
        definition = family.processor.tokenizer.backend_tokenizer.to_str()
        self._tokenizer = Tokenizer.from_str(definition)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = True  # That is: as the text that spells them.
        added = self._tokenizer.get_added_tokens_decoder()
        self._special = {token.content: number for number, token in added.items() if token.special}
        self._special_pattern = re.compile("|".join(map(re.escape, sorted(self._special, key=len, reverse=True))))
        self._initials = sorted({token[0] for token in self._special})
        self._unescape = {ord(_ESCAPE) + number: initial for number, initial in enumerate(self._initials)}
        self.vocabulary: dict[str, int] = self._tokenizer.get_vocab()
        self.vocabulary_size = max(self.vocabulary.values()) + 1
        """Without the rows that only pad the head."""
        self.fingerprint = digest(
            RENDERING_VERSION,
            DECODING_VERSION,
            definition,
            family.processor.chat_template,
            family.image_settings(),
        )

    def render(self, sample: Sample, max_length: int | None = None) -> Sequence:
        """The targets are each assistant turn's text and end token. Nothing is ever cut off."""
        limit = min(max_length or self.context_length, self.context_length)
        characters = sum(len(turn.text) for turn in sample.turns)
        if characters > limit * _MAX_CHARACTERS_PER_TOKEN or len(sample.turns) > limit // 2:
            raise self._too_long(f"{characters:,} characters in {len(sample.turns):,} turns", limit)
        messages = [self._message(turn) for turn in sample.turns]
        text = self._template(messages)
        ids, ends = self._tokenize(text)

        # The turns' places follow from the prompts that generation would be given.
        supervised = np.zeros(len(ids), bool)
        start = stop = 0
        for number, turn in enumerate(sample.turns):
            if turn.role == "assistant":
                prompt = self._template(messages[:number], add_generation_prompt=True)
                start = int(ends.searchsorted(len(prompt), side="right"))
                closing = np.flatnonzero(ids[start:] == self.family.end_token)
                if not text.startswith(prompt) or not closing.size:
                    raise RowError("The model's chat template does not mark off the assistant's turns.")
                stop = start + int(closing[0]) + 1
                supervised[start:stop] = True
        is_image = ids == self.family.image_token
        supervised &= ~is_image
        if is_image.sum() != len(sample.pictures):
            raise RowError("The model's chat template leaves out an image of this row.")

        answer = np.zeros(len(ids), bool)
        answer[start : stop - 1] = True
        if span := _last_answer(text, int(ends[start - 1]), int(ends[stop - 1])):
            answer &= (ends > span[0]) & (np.roll(ends, 1) < span[1])

        expansions = [self.family.expand(picture) for picture in sample.pictures]
        widths = np.ones(len(ids), np.int64)
        widths[is_image] = [len(expansion) for expansion in expansions]
        if widths.sum() > limit:
            raise self._too_long(f"{widths.sum():,} tokens", limit)
        places = widths.cumsum() - widths
        expanded, slots = ids.repeat(widths), []
        for picture, place, expansion in zip(sample.pictures, places[is_image], expansions, strict=True):
            expanded[place : place + len(expansion)] = expansion
            slots.append(Slots(picture, place + np.flatnonzero(np.equal(expansion, self.family.image_token))))
        return Sequence(expanded, places[supervised] - 1, answer[supervised], int(places[start]), tuple(slots))

    def decode(self, ids: Iterable[int], special_tokens: bool = False) -> str:
        return self._tokenizer.decode([int(token) for token in ids], skip_special_tokens=not special_tokens)

    def _too_long(self, size: str, limit: int) -> RowError:
        if limit < self.context_length:
            return RowError(f"The row has {size}, but data.max_length is {limit:,}. Raise it, or shorten the row.")
        return RowError(
            f"The row has {size}, but the model reads at most {limit:,} tokens. Shorten it, or spend fewer "
            "tokens on images through model.processor."
        )

    def _message(self, turn: Turn) -> dict[str, Any]:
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
                item["text"] = self._special_pattern.sub(self._escape, item["text"])
        return {"role": turn.role, "content": content}

    def _escape(self, match: re.Match[str]) -> str:
        return chr(ord(_ESCAPE) + self._initials.index(match[0][0])) + match[0][1:]

    def _template(self, messages: list[dict[str, Any]], add_generation_prompt: bool = False) -> str:
        try:
            processor = self.family.processor
            return processor.apply_chat_template(messages, add_generation_prompt=add_generation_prompt)
        except TemplateError as error:
            raise RowError(f"The model's chat template refuses this row: {error}") from error

    def _tokenize(self, text: str) -> tuple[Indices, Indices]:
        """Token ids, and the character at which each token ends. Only the template makes special tokens."""
        ids, ends, done = [], [], 0
        for special in (*self._special_pattern.finditer(text), None):
            plain = text[done : special.start() if special else None].translate(self._unescape)
            encoding = self._tokenizer.encode(plain, add_special_tokens=False)
            ids += encoding.ids
            ends += [done + end for _, end in encoding.offsets]
            if special:
                done = special.end()
                ids.append(self._special[special[0]])
                ends.append(done)
        return np.array(ids), np.array(ends)


def _last_answer(text: str, start: int, stop: int) -> tuple[int, int] | None:
    closing = text.rfind("</answer>", start, stop)
    opening = text.rfind("<answer>", start, max(closing, 0))
    return (opening + len("<answer>"), closing) if opening >= 0 else None
