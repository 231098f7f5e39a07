"""Vectors of `pair_rows` items from plain transformers, one at a time."""

import base64
import io

import torch
from PIL import Image
from torch.nn.functional import normalize


def stock_vector(model, processor, item, prompt="", pooling="last"):
    if not isinstance(item, dict):
        item = {"image" if item.startswith("data:") else "text": item}
    images = [Image.open(io.BytesIO(base64.b64decode(item["image"].partition(",")[2])))] if "image" in item else []
    words = prompt + item.get("text", "")
    content = [{"type": "image"}] * len(images) + [{"type": "text", "text": words}] * bool(words)
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(text=[text], return_tensors="pt", **{"images": [images]} if images else {})
    hidden = model(**inputs, output_hidden_states=True).hidden_states[-1][0]
    return normalize(hidden[-1] if pooling == "last" else hidden.mean(0), dim=0)


def stock_sides(model, processor, rows, **options):
    """The queries, and the targets followed by all negatives."""
    sides = [row["query"] for row in rows], [row["target"] for row in rows]
    sides[1].extend(item for row in rows for item in row.get("negatives", ()))
    return [torch.stack([stock_vector(model, processor, item, **options) for item in side]) for side in sides]
