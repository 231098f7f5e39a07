"""A model's chat template, and the token with which it ends the assistant's turn."""

from typing import Any

from jinja2 import TemplateError

from stillhouse.errors import RowError

Message = dict[str, Any]
"""With a list of parts for its content."""

# MIMIC-IT's simple format. <answer> and <|endofchunk|> are used where the tokenizer has them as tokens.
_SIMPLE = (
    "{{ bos_token if bos_token and bos_token != eos_token }}{% for turn in messages %}"
    "{% set parts = [{'type': 'text', 'text': turn.content}] if turn.content is string else turn.content %}"
    "{% set lead = ((parts | map(attribute='type') | list) + ['text']).index('text') * (turn.role == 'user') %}"
    "{{ 'IMAGE' * lead }}"
    "{{ {'user': 'User:', 'assistant': ' GPT:ANSWER'}.get(turn.role, '') }}"
    "{% for part in parts[lead:] %}{{ part.text if part.type == 'text' else 'IMAGE' }}{% endfor %}"
    "{{ {'system': ' ', 'assistant': 'END'}.get(turn.role, '') }}{% endfor %}"
    "{{ ' GPT:ANSWER' if add_generation_prompt else (eos_token if eos_token != 'END') }}"
)


class Chat:
    def __init__(self, processor: Any, tokenizer: Any, default: str | None) -> None:
        """A model without a template gets one, which its export then carries."""
        self._takes_parts = processor is not tokenizer
        self._owner = processor if getattr(processor, "chat_template", None) else tokenizer
        self.is_improvised = not (self._owner.chat_template or default)
        if not self._owner.chat_template:
            self._owner.chat_template = default or _simple(tokenizer, getattr(processor, "image_token", ""))
        self.template = self._owner.chat_template

        self._ending = ""
        turns = [{"role": role, "content": [{"type": "text", "text": role[::-1]}]} for role in ("user", "assistant")]
        rest = tokenizer.encode(self.text(turns).rpartition("tnatsissa")[2], add_special_tokens=False)
        special = [token for token in rest if getattr(tokenizer.added_tokens_decoder.get(token), "special", False)]
        if not special:  # As in LLaVA 1.5. Without an end, a student is never taught to stop.
            if tokenizer.eos_token is None:
                raise ValueError("neither its chat template nor its tokenizer has a token that ends an answer.")
            self._ending = tokenizer.eos_token
        self.end_token: int = special[0] if special else tokenizer.eos_token_id

        # A processor lets the tokenizer start the text, unless the template has done so.
        first = tokenizer.bos_token_id
        adds_first = self._takes_parts and tokenizer.encode("a")[0] == first
        self.first_tokens: list[int] = [first] if adds_first and not self._starts(turns, tokenizer.bos_token) else []

    def text(self, messages: list[Message], add_generation_prompt: bool = False) -> str:
        try:
            return self._owner.apply_chat_template(
                list(map(self._adapted, messages)), tokenize=False, add_generation_prompt=add_generation_prompt
            )
        except TemplateError as error:
            raise RowError(f"The model's chat template refuses this row: {error}") from error

    def _starts(self, messages: list[Message], token: str) -> bool:
        return self.text(messages).startswith(token)

    def _adapted(self, message: Message) -> Message:
        parts = message["content"]
        if self._ending and message["role"] == "assistant":
            *earlier, last = parts if parts and "text" in parts[-1] else [*parts, {"type": "text", "text": ""}]
            parts = [*earlier, last | {"text": last["text"] + self._ending}]
        return message | {"content": parts if self._takes_parts else "".join(part["text"] for part in parts)}


def _simple(tokenizer: Any, image: str) -> str:
    known = tokenizer.get_added_vocab()
    end = "<|endofchunk|>" if "<|endofchunk|>" in known else tokenizer.eos_token or ""
    return _SIMPLE.replace("END", end).replace("ANSWER", "<answer>" * ("<answer>" in known)).replace("IMAGE", image)
