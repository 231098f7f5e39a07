"""Captions to pictures with sentence-transformers' cached loss and LoRA. It saves the adapter."""

import argparse
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import torch
from datasets import Dataset
from peft import LoraConfig
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.base.sampler import DefaultBatchSampler
from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer
from transformers.modeling_outputs import BaseModelOutputWithPooling

from benchmarks.peers.common import DEVICE, DTYPE, LOADERS, picture


def pairs(batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
    return {"caption": batch["caption"], "image": list(map(picture, batch["image"]))}


class FirstInOrder(DefaultBatchSampler):
    """The file is in the order of our first epoch. Later epochs are shuffled, as ours are."""

    def __iter__(self) -> Iterator[list[int]]:
        rows = len(self.sampler)
        order = torch.randperm(rows) if self.epoch else torch.arange(rows)
        return (batch.tolist() for batch in order.split(self.batch_size))


def remember_pictures(model: Any) -> None:
    """Where only the result counts, the frozen encoder sees each picture once. Every item has one tile."""
    encode, known = model.get_image_features, {}

    def features(pixels: torch.Tensor, *_: Any, **__: Any) -> BaseModelOutputWithPooling:
        keys = [hashlib.sha256(each.float().cpu().numpy().tobytes()).digest() for each in pixels]
        for key, each in zip(keys, pixels, strict=True):
            if key not in known:
                with torch.inference_mode(False), torch.no_grad():
                    known[key] = encode(each[None]).pooler_output[0]
        return BaseModelOutputWithPooling(pooler_output=[known[key] for key in keys])  # type: ignore[arg-type]

    model.get_image_features = features


def main() -> None:
    parser = argparse.ArgumentParser()
    for name in ("model", "rows", "output"):
        parser.add_argument(name)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--test", help="Give Precision@1 on these rows. Such a run is not for timing.")
    parser.add_argument("--processor", type=json.loads, default={"do_image_splitting": False})
    options = parser.parse_args()

    encoder = Transformer(
        options.model,
        model_kwargs={"dtype": DTYPE},
        processor_kwargs=options.processor,
        processing_kwargs={"chat_template": {"add_generation_prompt": True}},
    )
    if options.test:
        remember_pictures(encoder.model)
    pooling = Pooling(encoder.get_embedding_dimension(), "lasttoken")
    model = SentenceTransformer(modules=[encoder, pooling, Normalize()], device=DEVICE)
    model.add_adapter(LoraConfig(r=16, lora_alpha=32, target_modules=r"text_model\..*_proj"))
    mini_batch = 2 if DEVICE == "cpu" and torch.float32 == DTYPE else 8  # There, the fastest of 1, 2 and 8.
    trainer = SentenceTransformerTrainer(
        model,
        SentenceTransformerTrainingArguments(
            output_dir=options.output,
            use_cpu=DEVICE == "cpu",
            bf16=torch.bfloat16 == DTYPE,
            per_device_train_batch_size=options.batch,
            num_train_epochs=options.epochs,
            learning_rate=2e-4,
            lr_scheduler_type="cosine",
            adam_beta2=0.95,
            dataloader_num_workers=LOADERS,
            batch_sampler=FirstInOrder,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        ),
        train_dataset=Dataset(pq.read_table(options.rows, columns=["caption", "image"])).with_transform(pairs),
        loss=CachedMultipleNegativesRankingLoss(model, scale=50, mini_batch_size=mini_batch),
    )
    trainer.train()
    encoder.model.save_pretrained(options.output)
    result: dict[str, Any] = {"losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]}
    result["parameters"] = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    if options.test:
        test = pairs(pq.read_table(options.test).to_pydict())
        scores = model.encode(test["caption"], batch_size=8) @ model.encode(test["image"], batch_size=8).T
        result["correct"] = ((scores >= scores.diagonal()[:, None]).sum(1) == 1).tolist()
    Path(options.output, "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
