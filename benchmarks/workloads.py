"""The benchmark's rows, from a Parquet file of pictures, questions and answers."""

import io
import random
from collections import defaultdict
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from transformers import AutoTokenizer

from stillhouse.data.plan import Plan

Rows = list[dict[str, Any]]

SCORED_TOKENS = 78


def charts(file: Path) -> list[Rows]:
    """Each picture's rows, in a seeded order."""
    grouped = defaultdict(list)
    for row in pq.read_table(file, columns=["id", "image", "question", "answer"]).to_pylist():
        grouped[row["image"]["bytes"]].append(row)
    return random.Random(0).sample(list(grouped.values()), len(grouped))


def with_crops_and_long_answers(rows: Rows, model: str) -> Rows:
    """A crop of its own for each row, and an answer drawn out with other rows' text to a fixed length."""
    tokenizer, choose, longer = AutoTokenizer.from_pretrained(model), random.Random(0), []
    for row in rows:
        image, crop = Image.open(io.BytesIO(row["image"]["bytes"])), io.BytesIO()
        left, top = choose.randrange(image.width // 2), choose.randrange(image.height // 2)
        image.crop((left, top, left + image.width // 2, top + image.height // 2)).save(crop, "PNG")
        words = " ".join(f"{other['question']} {other['answer']}." for other in [row, *choose.choices(rows, k=20)])
        answer = tokenizer.decode(tokenizer.encode(" " + words)[: SCORED_TOKENS - 1]).removeprefix(" ")
        longer.append(row | {"answer": answer, "teacher_images": [{"bytes": crop.getvalue()}]})
    return longer


def in_training_order(rows: Rows) -> Rows:
    """As our first epoch takes a file with one row group, so that both sides see the same batches."""
    return [rows[row] for _, row in Plan([len(rows)], len(rows), seed=0).picks(1)]


def one_tile(side: int) -> dict[str, Any]:
    """SmolVLM's processor settings for pictures of a multiple of 64 pixels."""
    size = {"longest_edge": side}
    return {"do_image_splitting": False, "size": size, "max_image_size": size, "image_seq_len": (side // 64) ** 2}


def write(rows: Rows, file: Path, group: int | None = None) -> Path:
    pq.write_table(pa.Table.from_pylist(rows), file, row_group_size=group)
    return file
