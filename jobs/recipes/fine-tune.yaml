# LoRA fine-tuning on a laptop. The files have the columns image, question and answer.
name: charts-sft
store: store
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  processor: {do_image_splitting: false}
  lora: {rank: 16, alpha: 32}
data:
  train: [{path: charts/train.parquet}]
  eval: [{path: charts/test.parquet}]
objective: {kind: sft}
train: {epochs: 1, batch_size: 8}
evaluate: {max_new_tokens: 32, numeric_tolerance: 0.05}
