"""Whisper's encoder, a projector and SmolVLM's decoder in a plain padded loop. It trains and saves the projector."""

import argparse
import io
import json
from pathlib import Path

import pyarrow.parquet as pq
import soundfile
import soxr
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers import WhisperFeatureExtractor, WhisperModel, get_cosine_schedule_with_warmup

from benchmarks.peers.common import DEVICE, DTYPE, load

_STACK, _SAMPLES_PER_TOKEN = 5, 1600


def main() -> None:
    parser = argparse.ArgumentParser()
    for name in ("model", "encoder", "rows", "output", "question"):
        parser.add_argument(name)
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    model, processor = load(options.model)
    model.requires_grad_(False)
    tokenizer, extractor = processor.tokenizer, WhisperFeatureExtractor.from_pretrained(options.encoder)
    encoder = WhisperModel.from_pretrained(options.encoder, dtype=DTYPE).encoder.to(DEVICE)
    width, slot = model.config.text_config.hidden_size, processor.image_token_id
    torch.manual_seed(0)
    projector = nn.Sequential(nn.Linear(_STACK * encoder.config.d_model, width), nn.GELU(), nn.Linear(width, width))
    projector.to(DEVICE)

    rows = pq.read_table(options.rows).to_pylist()
    orders = [torch.randperm(len(rows)) if epoch else torch.arange(len(rows)) for epoch in range(options.epochs)]
    batches = [[rows[number] for number in batch] for order in orders for batch in order.split(8)]
    optimizer = torch.optim.AdamW(projector.parameters(), 1e-3, (0.9, 0.95), weight_decay=0, fused=True)
    schedule, losses = get_cosine_schedule_with_warmup(optimizer, 0, len(batches)), []
    for batch in batches:
        waves = [soxr.resample(*soundfile.read(io.BytesIO(r["audio"]["bytes"]), dtype="float32"), 16000) for r in batch]
        counts, ids, labels = [-(-len(wave) // _SAMPLES_PER_TOKEN) for wave in waves], [], []
        for row, count in zip(batch, counts, strict=True):
            prompt = f"<|im_start|>User: {'<image>' * count}{options.question}<end_of_utterance>\nAssistant:"
            asked, answer = tokenizer.encode(prompt), tokenizer.encode(f" {row['text']}<end_of_utterance>")
            ids.append(torch.tensor(asked + answer))
            labels.append(torch.tensor([-100] * len(asked) + answer))
        mask = pad_sequence(list(map(torch.ones_like, ids)), True).to(DEVICE)
        ids, labels = pad_sequence(ids, True).to(DEVICE), pad_sequence(labels, True, -100).to(DEVICE)
        with torch.no_grad():
            bands = extractor(waves, sampling_rate=16000, return_tensors="pt")["input_features"]
            frames = encoder(bands.to(DEVICE, DTYPE)).last_hidden_state
        stacked = torch.cat(
            [each[: count * _STACK].view(count, -1) for each, count in zip(frames, counts, strict=True)]
        )
        with torch.autocast(DEVICE, DTYPE, enabled=torch.float32 != DTYPE):
            embeddings = model.get_input_embeddings()(ids).masked_scatter((ids == slot)[..., None], projector(stacked))
            loss = model(inputs_embeds=embeddings, attention_mask=mask, labels=labels, use_cache=False).loss
        loss.backward()
        nn.utils.clip_grad_norm_(projector.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    save_file(projector.state_dict(), Path(options.output, "projector.safetensors"))
    parameters = sum(weight.numel() for weight in projector.parameters())
    Path(options.output, "result.json").write_text(json.dumps({"losses": losses, "parameters": parameters}))


if __name__ == "__main__":
    main()
