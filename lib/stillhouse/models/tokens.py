"""Text to tokens, such that only a chat template can make a special token, and never the data."""

import re
import secrets
from collections.abc import Iterable
from typing import Any

import numpy as np
from tokenizers import AddedToken, Tokenizer

from stillhouse.models.sequence import Indices

# Stands in for the first character of data that spells a special token. Readers refuse lone surrogates.
_ESCAPE = "\ud800"
SLOT, SLOT_ID = "\udfff", -1
"""A place for an embedding, where the vocabulary has no token for one. No data can spell it either."""


class Tokens:
    """Data is escaped before the template sees it. The template's tokens then get names that no data can guess.

    The whole text is encoded in one call, because some tokenizers treat its start, or the space around a
    special token, differently.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.definition: str = tokenizer.backend_tokenizer.to_str()
        self._backend = backend = Tokenizer.from_str(self.definition)
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True  # That is: as the text that spells them.
        self.vocabulary: dict[str, int] = backend.get_vocab()
        special = {number: token for number, token in backend.get_added_tokens_decoder().items() if token.special}
        self.special = list(special)

        nonce = secrets.token_hex(6)
        self._aliases = {token.content: f"<{nonce}{number}>" for number, token in special.items()}
        flags = ("lstrip", "rstrip", "single_word", "normalized")
        backend.add_tokens(
            [
                AddedToken(self._aliases[t.content], **{flag: getattr(t, flag) for flag in flags})
                for t in special.values()
            ]
        )
        backend.add_tokens([AddedToken(slot := f"<{nonce}>", normalized=False)])
        self._real = np.arange(max(self.vocabulary.values()) + 2 + len(special))
        self._real[backend.token_to_id(slot)] = SLOT_ID
        self._real[np.array(list(map(backend.token_to_id, self._aliases.values())))] = self.special
        self._pattern = re.compile("|".join(map(re.escape, sorted(self._aliases, key=len, reverse=True))))
        self._initials = sorted({token[0] for token in self._aliases})
        self._unescape = {ord(_ESCAPE) + number: initial for number, initial in enumerate(self._initials)}
        self._unescape[ord(SLOT)] = slot

    def escape(self, data: str) -> str:
        return self._pattern.sub(
            lambda match: chr(ord(_ESCAPE) + self._initials.index(match[0][0])) + match[0][1:], data
        )

    def spell(self, templated: str) -> str:
        """As `encode` needs it."""
        return self._pattern.sub(lambda match: self._aliases[match[0]], templated).translate(self._unescape)

    def encode(self, spelt: str, first: list[int]) -> tuple[Indices, Indices]:
        """Token ids after the `first` ones, and the character at which each token ends."""
        encoding = self._backend.encode(spelt, add_special_tokens=False)
        ends = [0] * len(first) + [end for _, end in encoding.offsets]
        return self._real[first + encoding.ids], np.array(ends)

    def decode(self, ids: Iterable[int], special_tokens: bool) -> str:
        return self._backend.decode([int(token) for token in ids], skip_special_tokens=not special_tokens)
