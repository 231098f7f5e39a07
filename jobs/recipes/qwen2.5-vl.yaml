# LoRA fine-tuning of Qwen2.5-VL on one GPU, with at most 768 tokens for a picture.
name: charts-qwen
store: store
model:
  path: Qwen/Qwen2.5-VL-3B-Instruct
  processor: {max_pixels: 602112}
  lora: {rank: 16, alpha: 32}
data:
  train: [{path: charts/train.parquet}]
  eval: [{path: charts/test.parquet}]
objective: {kind: sft}
train: {epochs: 2, batch_size: 32, lr: 1.0e-4}
evaluate: {max_new_tokens: 32, numeric_tolerance: 0.05}
