"""Idefics3 and Whisper models with random weights and a tokenizer made on the spot. They need no network."""

from dataclasses import dataclass
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    Idefics3Config,
    Idefics3ForConditionalGeneration,
    Idefics3ImageProcessor,
    Idefics3Processor,
    TokenizersBackend,
    WhisperConfig,
    WhisperFeatureExtractor,
    WhisperForConditionalGeneration,
)

_TEMPLATE = (
    "<s>{% for turn in messages %}{{ turn.role | upper }}:{{ ' ' if turn.content[0].type == 'text' }}"
    "{% for part in turn.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}"
    "<end_of_utterance>\n{% endfor %}{{ 'ASSISTANT:' if add_generation_prompt }}"
)
_SPECIAL = ["<pad>", "<s>", "<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>"]
_SPECIAL += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
_CORPUS = "USER: what colour is the square in this picture? ASSISTANT: the square is red, green or blue."


@dataclass(frozen=True)
class Tower:
    width: int
    inner: int
    layers: int
    heads: int


@dataclass(frozen=True)
class Shape:
    text: Tower
    key_heads: int
    vocabulary: int
    vision: Tower
    tile: int
    patch: int
    shuffle: int
    spread: float
    """Of the initial weights. With too little, attention is uniform and hides wrong positions."""


TINY = Shape(Tower(32, 64, 2, 4), 2, 384, Tower(16, 32, 2, 2), tile=32, patch=8, shuffle=2, spread=0.2)
SMOLVLM_256M = Shape(Tower(576, 1536, 30, 9), 3, 49280, Tower(768, 3072, 12, 12), 512, 16, 4, 0.02)
# Qwen2.5-VL-3B's language model, under SmolVLM's encoder.
DECODER_3B = Shape(Tower(2048, 11008, 36, 16), 2, 151936, Tower(768, 3072, 12, 12), 512, 16, 2, 0.02)


def save_random_model(folder: Path, shape: Shape = TINY, seed: int = 0, corpus: str = _CORPUS) -> Path:
    tokenizer = _tokenizer(corpus)
    images = Idefics3ImageProcessor(
        size={"longest_edge": 3 * shape.tile}, max_image_size={"longest_edge": shape.tile}, do_image_splitting=False
    )
    tokens = (shape.tile // shape.patch // shape.shuffle) ** 2
    Idefics3Processor(images, tokenizer, image_seq_len=tokens, chat_template=_TEMPLATE).save_pretrained(folder)

    def tower(sizes: Tower) -> dict[str, float]:
        return {
            "hidden_size": sizes.width,
            "intermediate_size": sizes.inner,
            "num_hidden_layers": sizes.layers,
            "num_attention_heads": sizes.heads,
            "initializer_range": shape.spread,
        }

    special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    text = {"model_type": "llama", "num_key_value_heads": shape.key_heads, "vocab_size": shape.vocabulary}
    config = Idefics3Config(
        text_config={**tower(shape.text), **text, **special, "max_position_embeddings": 4096},
        vision_config={**tower(shape.vision), "image_size": shape.tile, "patch_size": shape.patch},
        scale_factor=shape.shuffle,
        image_token_id=_SPECIAL.index("<image>"),
        pad_token_id=0,
    )
    torch.manual_seed(seed)
    Idefics3ForConditionalGeneration(config).save_pretrained(folder)
    return folder


def save_whisper(folder: Path) -> Path:
    """With windows of one second."""
    sizes = {"num_mel_bins": 8, "d_model": 16, "max_source_positions": 50, "vocab_size": 4, "init_std": 0.2}
    sizes |= {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    tokens = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "decoder_start")}
    config = WhisperConfig(**sizes, **tokens, encoder_ffn_dim=24, decoder_ffn_dim=8, begin_suppress_tokens=None)
    torch.manual_seed(0)
    WhisperForConditionalGeneration(config).save_pretrained(folder)
    WhisperFeatureExtractor(feature_size=8, chunk_length=1).save_pretrained(folder)
    return folder


def _tokenizer(corpus: str) -> TokenizersBackend:
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=340, special_tokens=_SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([corpus], trainer)
    return TokenizersBackend(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="<end_of_utterance>"
    )
