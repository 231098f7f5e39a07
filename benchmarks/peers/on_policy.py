"""On-policy distillation with TRL's DistillationTrainer, from a frozen copy of the student. It saves the adapter."""

import json
import sys
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import torch
from datasets import Dataset
from peft import LoraConfig
from trl import DistillationConfig, DistillationTrainer

from benchmarks.peers.common import DEVICE, DTYPE, load, picture


def prompts(batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
    return {
        "image": list(map(picture, batch["image"])),
        "prompt": [[{"role": "user", "content": question}] for question in batch["question"]],
    }


def main(path: str, rows: str, output: str, tokens: str) -> None:
    (model, processor), (teacher, _) = load(path), load(path)
    trainer = DistillationTrainer(
        model,
        teacher,
        DistillationConfig(
            output_dir=output,
            use_cpu=DEVICE == "cpu",
            bf16=torch.bfloat16 == DTYPE,
            activation_checkpointing=False,
            per_device_train_batch_size=8,
            num_train_epochs=1,
            learning_rate=2e-4,
            lr_scheduler_type="cosine",
            adam_beta2=0.95,
            beta=0.5,
            max_completion_length=int(tokens),
            generation_kwargs={"min_new_tokens": int(tokens)},
            pad_to_multiple_of=None,
            shuffle_dataset=False,  # The file is in the order of our first epoch.
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        ),
        train_dataset=Dataset(pq.read_table(rows)).with_transform(prompts),
        processing_class=processor,
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules=r"model\.text_model\..*_proj"),
    )
    trainer.train()
    trainer.model.save_pretrained(output)
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    result = {"losses": [s["loss"] for s in steps], "lengths": [s["completions/mean_length"] for s in steps]}
    result["parameters"] = sum(weight.numel() for weight in trainer.model.parameters() if weight.requires_grad)
    Path(output, "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
