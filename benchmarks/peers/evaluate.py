"""Batched greedy `generate`, for a base model and then a trained one. On a CPU, batches of 8 are its fastest."""

import json
import sys
from pathlib import Path

import pyarrow.parquet as pq
import torch

from benchmarks.peers.common import DEVICE, load, picture, question

NEW_TOKENS = 32


@torch.inference_mode()
def main(base: str, trained: str, rows_path: str, output: str, batch_size: str = "8") -> None:
    rows, outputs = pq.read_table(rows_path).to_pylist(), {}
    for role, path in {"base": base, "trained": trained}.items():
        model, processor = load(path)
        outputs[role] = []
        for start in range(0, len(rows), int(batch_size)):
            batch = rows[start : start + int(batch_size)]
            inputs = processor(
                text=[processor.apply_chat_template(question(row), add_generation_prompt=True) for row in batch],
                images=[[picture(row["image"])] for row in batch],
                padding=True,
                padding_side="left",
                return_tensors="pt",
            ).to(DEVICE)
            ids = model.generate(**inputs, do_sample=False, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS)
            outputs[role] += processor.batch_decode(ids[:, -NEW_TOKENS:], skip_special_tokens=True)
    Path(output, "outputs.json").write_text(json.dumps(outputs))


if __name__ == "__main__":
    main(*sys.argv[1:])
