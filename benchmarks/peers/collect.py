"""Teacher traces from two plain transformers passes a row, with logits only where they are scored."""

import sys
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import torch
from safetensors.torch import save_file

from benchmarks.peers.common import DEVICE, answer, load, picture, question, text
from stillhouse.recipe.objectives import Distill


@torch.inference_mode()
def main(model_path: str, rows: str, output: str) -> None:
    model, processor = load(model_path)
    wording = Distill(kind="distill")

    def log_probs(row: dict[str, Any], hinted: bool) -> torch.Tensor:
        hint = [text(wording.intro), {"type": "image"}, text(wording.transition)] if hinted else []
        images = [picture(row["image"]), *map(picture, row["teacher_images"] if hinted else ())]
        chat = processor.apply_chat_template(question(row, *hint) + answer(row))
        inputs = processor(text=chat, images=[images], return_tensors="pt").to(DEVICE)
        scored = len(processor.tokenizer.encode(" " + row["answer"])) + 1
        # The chat ends with the end token and a newline, and neither predicts a target.
        return model(**inputs, logits_to_keep=scored + 2, use_cache=False).logits[0, :-2].float().log_softmax(-1)

    traces = []
    for row in pq.read_table(rows).to_pylist():
        hinted, plain = log_probs(row, True), log_probs(row, False)
        top, ids = hinted.topk(wording.top_k)
        tail = hinted.scatter(1, ids, -torch.inf).logsumexp(1)
        traces.append((ids.int(), top.half(), tail.half(), (hinted.exp() * (hinted - plain)).sum(1).half()))
    columns = zip(("ids", "log_probs", "log_tail", "weights"), map(torch.cat, zip(*traces, strict=True)), strict=True)
    save_file(dict(columns), Path(output, "traces.safetensors"))


if __name__ == "__main__":
    main(*sys.argv[1:])
