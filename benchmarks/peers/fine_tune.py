"""Fine-tuning with TRL's SFTTrainer. With LoRA, it saves only the adapter."""

import argparse
import json
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from benchmarks.peers.common import DEVICE, DTYPE, LOADERS, answer, cells, load, picture, question


def main() -> None:
    parser = argparse.ArgumentParser()
    for name in ("model", "rows", "output"):
        parser.add_argument(name)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--steps", type=int, default=-1)
    parser.add_argument("--batch", type=int, default=8)
    for name in ("--encoder", "--splitting", "--full"):
        parser.add_argument(name, action="store_true")
    options = parser.parse_args()

    def conversational(batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
        rows = [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]
        images = {"images": [list(map(picture, cells(row))) for row in rows]} if cells(rows[0]) else {}
        return images | {"prompt": list(map(question, rows)), "completion": list(map(answer, rows))}

    model, processor = load(options.model, options.splitting)
    for module in set(model.model.children()) - {model.get_decoder()}:
        module.requires_grad_(False)
    table = pq.read_table(options.rows)
    if cells(table.slice(0, 1).to_pylist()[0]):
        dataset = Dataset(table).with_transform(conversational)
    else:  # TRL tokenises text beforehand.
        dataset = Dataset.from_dict(conversational(table.to_pydict()))
    towers = "text_model|language_model" + "|vision_model" * options.encoder
    adapters = LoraConfig(r=16, lora_alpha=32, target_modules=rf"model\.({towers})\..*(_proj|fc\d)")
    trainer = SFTTrainer(
        model,
        SFTConfig(
            output_dir=options.output,
            use_cpu=DEVICE == "cpu",
            bf16=torch.bfloat16 == DTYPE,
            activation_checkpointing=False,
            max_length=None,
            dataloader_num_workers=LOADERS,
            per_device_train_batch_size=options.batch,
            num_train_epochs=options.epochs,
            max_steps=options.steps,
            learning_rate=2e-4,
            lr_scheduler_type="cosine",
            adam_beta2=0.95,
            train_sampling_strategy="sequential",  # The file is in the order of our first epoch.
            remove_unused_columns=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        ),
        train_dataset=dataset,
        processing_class=processor,
        peft_config=None if options.full else adapters,
    )
    collate, end = trainer.data_collator, processor.tokenizer.eos_token_id

    def without_last_newline(examples: list[dict[str, Any]]) -> dict[str, Any]:
        """TRL also supervises the newline after the end token. Leaving it out makes the losses comparable."""
        batch = collate(examples)
        batch["labels"][:, 1:][batch["input_ids"][:, :-1] == end] = -100
        return batch

    trainer.data_collator = without_last_newline
    seconds = trainer.train().metrics["train_runtime"]
    trainer.model.save_pretrained(options.output)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    parameters = sum(weight.numel() for weight in trainer.model.parameters() if weight.requires_grad)
    result = {"losses": losses, "parameters": parameters, "seconds": seconds}
    result["device_bytes"] = torch.cuda.max_memory_allocated() if DEVICE == "cuda" else 0
    Path(options.output, "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
