"""The model and the rows, as every peer loads them."""

import io
import os
from typing import Any

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = getattr(torch, os.environ.get("BENCH_DTYPE", "bfloat16"))
LOADERS = 8 if DEVICE == "cuda" else 0
"""Processes that prepare batches. On a CPU, they would take the model's cores."""


def load(path: str, splitting: bool = False) -> tuple[Any, Any]:
    processor = AutoProcessor.from_pretrained(path, do_image_splitting=splitting)
    model = AutoModelForImageTextToText.from_pretrained(path, dtype=DTYPE, device_map=DEVICE)
    if hasattr(model.model, "visual"):
        # Without the flash-attn package, Qwen's encoder attends one window at a time. This lends it our kernel.
        from stillhouse.models.attention import WITH_BOUNDS

        model.model.visual.config._attn_implementation_internal = WITH_BOUNDS
    return model, processor


def picture(cell: dict[str, bytes]) -> Image.Image:
    image = Image.open(io.BytesIO(cell["bytes"])).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def cells(row: dict[str, Any]) -> list[dict[str, bytes]]:
    """Of its pictures."""
    return [row["image"]] if "image" in row else row.get("images", [])


def text(words: str) -> dict[str, str]:
    return {"type": "text", "text": words}


def question(row: dict[str, Any], *more: dict[str, str]) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [*({"type": "image"} for _ in cells(row)), text(row["question"]), *more]}]


def answer(row: dict[str, Any]) -> list[dict[str, Any]]:
    return [{"role": "assistant", "content": [text(row["answer"])]}]
