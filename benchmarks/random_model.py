"""Idefics3, Qwen2.5-VL and Whisper models with random weights and a tokenizer made on the spot, without a network."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    Idefics3Config,
    Idefics3ForConditionalGeneration,
    Idefics3ImageProcessor,
    Idefics3Processor,
    Qwen2_5_VLConfig,
    Qwen2_5_VLForConditionalGeneration,
    Qwen2_5_VLProcessor,
    Qwen2VLImageProcessor,
    Qwen2VLVideoProcessor,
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
_QWEN_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{% for part in turn.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}{% endfor %}"
    "<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
_QWEN_SPECIAL = [f"<|{name}|>" for name in ("endoftext", "im_start", "im_end", "image_pad", "video_pad")]
_QWEN_SPECIAL += ["<|vision_start|>", "<|vision_end|>"]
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
QWEN_3B = Shape(Tower(2048, 11008, 36, 16), 2, 151936, Tower(1280, 3420, 32, 16), 112, 14, 2, 0.02)
"""For `save_qwen`, where a tile is a window of the encoder's attention."""


def save_random_model(folder: Path, shape: Shape = TINY, seed: int = 0, corpus: str = _CORPUS) -> Path:
    tokenizer = _tokenizer(corpus, _SPECIAL)
    images = Idefics3ImageProcessor(
        size={"longest_edge": 3 * shape.tile}, max_image_size={"longest_edge": shape.tile}, do_image_splitting=False
    )
    tokens = (shape.tile // shape.patch // shape.shuffle) ** 2
    Idefics3Processor(images, tokenizer, image_seq_len=tokens, chat_template=_TEMPLATE).save_pretrained(folder)
    config = Idefics3Config(
        text_config=_decoder(shape) | {"model_type": "llama"},
        vision_config=_tower(shape.vision, shape.spread) | {"image_size": shape.tile, "patch_size": shape.patch},
        scale_factor=shape.shuffle,
        image_token_id=_SPECIAL.index("<image>"),
        pad_token_id=0,
    )
    torch.manual_seed(seed)
    Idefics3ForConditionalGeneration(config).save_pretrained(folder)
    return folder


def save_qwen(folder: Path, shape: Shape = QWEN_3B) -> Path:
    """In bfloat16. It is drawn on the GPU if there is one, which takes seconds where a CPU takes minutes."""
    images, videos = Qwen2VLImageProcessor(patch_size=shape.patch), Qwen2VLVideoProcessor()
    tokenizer = _tokenizer(_CORPUS, _QWEN_SPECIAL)
    Qwen2_5_VLProcessor(images, tokenizer, videos, chat_template=_QWEN_TEMPLATE).save_pretrained(folder)
    sixteenth, eye = shape.text.width // shape.text.heads // 16, shape.vision
    angles = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [n * sixteenth for n in (2, 3, 3)]}
    vision = {"hidden_size": eye.width, "intermediate_size": eye.inner, "depth": eye.layers, "num_heads": eye.heads}
    vision |= {"out_hidden_size": shape.text.width, "patch_size": shape.patch, "window_size": shape.tile}
    config = Qwen2_5_VLConfig(
        text_config=_decoder(shape) | {"rope_parameters": angles},
        vision_config=vision | {"fullatt_block_indexes": list(range(7, eye.layers, 8))},
        **{f"{name}_token_id": n for n, name in enumerate(("image", "video", "vision_start", "vision_end"), start=3)},
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        network = Qwen2_5_VLForConditionalGeneration._from_config(config, dtype=torch.bfloat16)
    network.save_pretrained(folder, max_shard_size="4GB")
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


def _tower(sizes: Tower, spread: float) -> dict[str, Any]:
    return {
        "hidden_size": sizes.width,
        "intermediate_size": sizes.inner,
        "num_hidden_layers": sizes.layers,
        "num_attention_heads": sizes.heads,
        "initializer_range": spread,
    }


def _decoder(shape: Shape) -> dict[str, Any]:
    sizes = {"num_key_value_heads": shape.key_heads, "vocab_size": shape.vocabulary, "max_position_embeddings": 4096}
    return _tower(shape.text, shape.spread) | sizes | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def _tokenizer(corpus: str, special: list[str]) -> TokenizersBackend:
    """The first special tokens pad, start and end."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=340, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([corpus], trainer)
    return TokenizersBackend(tokenizer_object=backend, pad_token=special[0], bos_token=special[1], eos_token=special[2])
