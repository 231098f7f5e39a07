"""Any other transformers model that reads pictures or text and writes text.

Text decoders that are known to keep a pack's sequences apart are packed. Everything else runs through the
stock forward pass in padded batches.
"""

import re
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.auto import modeling_auto

from stillhouse.data.images import Picture
from stillhouse.models.family import Family
from stillhouse.recipe.model import Group

_PACKING = ("llama", "mistral", "qwen2", "qwen3", "smollm3", "olmo2", "phi3", "gemma3_text")
_GROUPS: dict[Group, str] = {
    "language": r"language_model|text_model|lm_head",
    "audio": r"audio",
    "projector": r"project(or|ion)|connector|merger|aligner|adapter|resampler|newline|embed_vision",
    "vision": r"vision|visual|image",
}


def depends_on_longest(config: Any) -> bool:
    """Some rotary embeddings change with the longest row of a batch."""
    return bool(re.search("dynamic|longrope", str(getattr(config, "rope_parameters", ""))))


def can_pack(config: Any) -> bool:
    unusual = any(getattr(config, key, None) for key in ("final_logit_softcapping", "use_bidirectional_attention"))
    return config.model_type in _PACKING and not unusual and not depends_on_longest(config)


class Generic(Family):
    def __init__(self, folder: Path, config: Any, settings: dict[str, Any]) -> None:
        kind = config.model_type
        self._sees = kind in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        is_decoder = kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and (
            kind not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES or getattr(config, "is_decoder", False)
        )
        if config.is_encoder_decoder or not (self._sees or is_decoder):
            raise ValueError(f"its type, {kind!r}, is no causal decoder of text.")
        super().__init__(folder, config, settings)
        if not self._sees:
            self.model_class, self.marker, self.image_token = AutoModelForCausalLM, None, None
        elif not self.marker or self.image_token is None:
            raise ValueError(f"its type, {kind!r}, has no token that stands for a picture's embeddings.")
        self.packs = not self._sees and can_pack(config)
        self._expansion = lru_cache(1024)(self._expansion_of)
        if self._sees:
            self._require_plain_processor()

    def open_processor(self, folder: Path, settings: dict[str, Any]) -> Any:
        if self._sees:
            return super().open_processor(folder, settings)
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

    def processor_keys(self) -> set[str]:
        return super().processor_keys() if self._sees else set()

    def image_settings(self) -> dict[str, Any]:
        return super().image_settings() if self._sees else {}

    def expand(self, picture: Picture) -> str:
        return self._expansion(picture.size)

    def own_group_of(self, name: str) -> Group:
        return next((group for group, pattern in _GROUPS.items() if re.search(pattern, name)), "language")

    def media_inputs(self, ids: Tensor, images: list[list[Image.Image]]) -> dict[str, Any]:
        """The processor's other outputs for a batch. It sees only markers, since it would parse the data's text."""
        if not self._sees:
            return {}
        shown = [row for row in images if row] or [[Image.new("RGB", (64, 64))]]
        inputs = self._process([(self.marker or "") * len(row) for row in shown], shown)
        theirs, is_token = inputs.pop("input_ids"), inputs.pop("attention_mask").bool()
        by_token = {key for key, value in inputs.items() if getattr(value, "shape", None) == theirs.shape}
        for key in by_token:  # Such as token types, which follow from the ids.
            table = torch.zeros(int(max(ids.max(), theirs.max())) + 1, dtype=inputs[key].dtype)
            inputs[key] = table.index_put_((theirs[is_token],), inputs[key][is_token])[ids]
        return {key: value for key, value in inputs.items() if any(images) or key in by_token}

    def _process(self, texts: list[str], images: list[list[Image.Image]]) -> dict[str, Any]:
        return dict(
            self.processor(text=texts, images=images, padding=True, add_special_tokens=False, return_tensors="pt")
        )

    def _expansion_of(self, size: tuple[int, int]) -> str:
        [ids] = self._process([self.marker or ""], [[Image.new("RGB", size)]])["input_ids"].tolist()
        return self.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)

    def _require_plain_processor(self) -> None:
        """One that adds text of its own, or masks of its own, needs an adapter."""
        images = [Image.new("RGB", size) for size in ((90, 40), (50, 70))]
        theirs = self._process([f"a{self.marker}b{self.marker}c"], [images])
        text = "a{}b{}c".format(*(self._expansion(image.size) for image in images))
        ids = self.tokenizer(text, add_special_tokens=False, return_tensors="pt")["input_ids"]
        ours = self.media_inputs(ids, [images]) | {"input_ids": ids}
        if not all(np.array_equal(value, theirs[key]) for key, value in ours.items()):
            raise ValueError(
                f"the processor of {self.config.model_type!r} does more than expand each picture's marker."
            )
